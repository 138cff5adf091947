#include "wrapq/kernels/format.h"

#include <gtest/gtest.h>

#include "reference.h"

namespace wrapq {
namespace {

TEST(Format, KnowsItsNameAndRange) {
  for (const auto& table : reference::all_tables()) {
    const Format format = Format::named(table.name);
    EXPECT_EQ(format.name(), table.name);
    EXPECT_EQ(format.lowest(), table.levels.front().value) << table.name;
    EXPECT_EQ(format.highest(), table.levels.back().value) << table.name;
    EXPECT_EQ(format.bits, std::bit_width(table.levels.size() - 1)) << table.name;
  }
}

TEST(Format, HasShortNames) {
  EXPECT_EQ(Format::named("fp8"), Format::named("fp8_e4m3"));
  EXPECT_EQ(Format::named("fp4"), Format::named("fp4_e2m1"));
}

TEST(Format, ListsTheValidNamesForAnUnknownOne) {
  for (const char* name :
       {"", "u", "int", "int1", "int17", "int08", "int-8", "int8 ", "INT8", "int99999999999"}) {
    try {
      Format::named(name);
      ADD_FAILURE() << "accepted '" << name << "'";
    } catch (const std::invalid_argument& error) {
      EXPECT_NE(std::string(error.what()).find("uint2 to uint16, fp8_e4m3"), std::string::npos);
    }
  }
}

}  // namespace
}  // namespace wrapq
