#include <random>

#include "backends.h"
#include "reference.h"

namespace wrapq::kernels {
namespace {

using reference::same;
using reference::Table;

struct Scales {
  Layout layout;
  std::vector<float> scale{1};
  std::vector<int32_t> zero_point;
};

Scales per_tensor(size_t size, float scale = 1, std::vector<int32_t> zero_point = {}) {
  const auto columns = static_cast<int64_t>(size);
  return {{1, columns, 1, columns}, {scale}, std::move(zero_point)};
}

class RoundingKernel : public OnEachBackend {
 protected:
  template <class Out, class In>
  std::vector<Out> apply(Operation operation, const std::string& format, std::vector<In> input,
                         Type input_type, Type output_type, Scales scales) {
    std::vector<Out> output(input.size());
    const Rounding job{operation,
                       Format::named(format),
                       scales.layout,
                       {place(input), input_type},
                       {place(output), output_type},
                       place(scales.scale),
                       scales.zero_point.empty() ? nullptr : place(scales.zero_point)};
    run(
        job.layout.size(), [&](int64_t begin, int64_t end) { cpu::round(job, begin, end); },
        [&](auto stream) { cuda::round(job, stream); });
    return output;
  }

  template <class Code>
  void check_as(Type code_type, const Table& table, const std::vector<float>& x, const Scales& scales) {
    const auto fake =
        apply<float>(Operation::fake_quantize, table.name, x, Type::float32, Type::float32, scales);
    const auto codes = apply<Code>(Operation::quantize, table.name, x, Type::float32, code_type, scales);
    const auto back =
        apply<float>(Operation::dequantize, table.name, codes, code_type, Type::float32, scales);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const int64_t slice = slice_at(scales.layout, i);
      const float scale = scales.scale[slice];
      const auto level =
          table.nearest(x[i] / scale, scales.zero_point.empty() ? 0 : scales.zero_point[slice]);
      const bool right = std::isnan(x[i]) ? codes[i] == table.nan_code && std::isnan(fake[i])
                                          : codes[i] == level.code && same(back[i], fake[i]) &&
                                                same(fake[i], static_cast<float>(level.value) * scale);
      ASSERT_TRUE(right) << table.name << " at " << i << ": " << x[i] << " / " << scale << " gave code "
                         << +codes[i] << " for " << level.code << ", and " << fake[i] << ", " << back[i];
    }
  }

  /// All three operations against the table.
  void check(const Table& table, const std::vector<float>& x, const Scales& scales) {
    const bool is_signed = table.levels.front().code < 0;
    if (table.levels.size() > 256) {
      if (is_signed) return check_as<int16_t>(Type::int16, table, x, scales);
      return check_as<uint16_t>(Type::uint16, table, x, scales);
    }
    if (is_signed) return check_as<int8_t>(Type::int8, table, x, scales);
    return check_as<uint8_t>(Type::uint8, table, x, scales);
  }

  /// A half-precision type's every value is read exactly, and every hard value is written to the nearest.
  void check_half(Type type, const Table& half) {
    // The code 1 stands for its scale, so dequantizing writes out any float.
    std::vector<float> values = reference::hard_values(half);
    std::erase_if(values, [&](float value) { return std::abs(value) > half.levels.back().value; });
    const Scales each{{1, std::ssize(values), 1, 1}, values};
    const auto written = apply<uint16_t>(Operation::dequantize, "int8", std::vector<int8_t>(values.size(), 1),
                                         Type::int8, type, each);
    for (size_t i = 0; i < values.size(); ++i)
      ASSERT_EQ(written[i], half.nearest(values[i]).code) << values[i];

    // In steps of a 1024th of the right value, a value that is read right is code 1024.
    std::vector<uint16_t> patterns;
    Scales steps;
    steps.scale.clear();
    for (const auto& [code, value] : half.levels) {
      patterns.push_back(code);
      steps.scale.push_back(static_cast<float>(value == 0 ? 1 : value / 1024));
    }
    steps.layout = {1, std::ssize(patterns), 1, 1};
    const auto read = apply<float>(Operation::fake_quantize, "int16", patterns, type, Type::float32, steps);
    for (size_t i = 0; i < read.size(); ++i) ASSERT_EQ(read[i], half.levels[i].value) << patterns[i];
  }
};

TEST_P(RoundingKernel, WalksEveryCodeAndTie) {
  for (const Table& table : reference::all_tables()) {
    std::vector<float> x = reference::hard_values(table);
    x.insert(x.begin(), NAN);
    x.push_back(NAN);
    check(table, x, per_tensor(x.size()));
  }
}

TEST_P(RoundingKernel, AddsOddZeroPointsAfterRoundingTheTrueQuotient) {
  for (const Table& table : reference::all_tables()) {
    if (!Format::named(table.name).is_integer() || table.levels.size() > 4096) continue;
    for (const int zero_point : {table.levels.front().code, 1, table.levels.back().code}) {
      for (const float scale : {0.25F, 0.0371F, -1.7F}) {
        std::vector<float> x = reference::hard_values(table, zero_point);
        for (float& value : x) value *= scale;
        check(table, x, per_tensor(x.size(), scale, {zero_point}));
      }
    }
  }
}

TEST_P(RoundingKernel, FindsEachElementsScale) {
  std::mt19937 random(1);
  std::uniform_real_distribution<float> uniform(-1, 1);
  for (const Table& table : reference::all_tables()) {
    const Format format = Format::named(table.name);
    for (const Layout& layout : kLayouts) {
      Scales scales{layout, std::vector<float>(layout.slices())};
      for (float& scale : scales.scale) scale = std::exp(uniform(random)) / format.highest();
      if (!format.is_signed) scales.zero_point.resize(layout.slices());
      for (int32_t& zero_point : scales.zero_point) zero_point = random() % table.levels.size();
      std::vector<float> x(layout.size());
      for (float& value : x) value = uniform(random);
      check(table, x, scales);
    }
  }
}

TEST_P(RoundingKernel, DecodesTheNansAndInfinitiesOfFp8) {
  const std::vector<uint8_t> codes{0x7F, 0xFF, 0x7C, 0xFC, 0x7D, 0xFE};
  const auto check_values = [&](const std::string& format, const std::vector<float>& expected) {
    const auto values = apply<float>(Operation::dequantize, format, codes, Type::uint8, Type::float32,
                                     per_tensor(codes.size()));
    EXPECT_TRUE(std::ranges::equal(values, expected, same)) << format;
  };
  check_values("fp8_e4m3", {NAN, NAN, 384, -384, 416, -448});
  check_values("fp8_e5m2", {NAN, NAN, INFINITY, -INFINITY, NAN, NAN});
}

TEST_P(RoundingKernel, ConvertsEveryFloat16) {
  check_half(Type::float16, reference::float_table("float16", 5, 10, 0x7C00, 0));
}

TEST_P(RoundingKernel, ConvertsEveryBfloat16) {
  check_half(Type::bfloat16, reference::float_table("bfloat16", 8, 7, 0x7F80, 0));
}

TEST_P(RoundingKernel, HalvesOverflowToInfinityAndKeepNan) {
  const auto write = [&](Type type, float value) {
    return apply<uint16_t>(Operation::dequantize, "int8", std::vector<int8_t>(19, 1), Type::int8, type,
                           per_tensor(19, value));
  };
  const auto all = [](uint16_t pattern) { return std::vector<uint16_t>(19, pattern); };
  EXPECT_EQ(write(Type::float16, 65519), all(0x7BFF));
  EXPECT_EQ(write(Type::float16, 65520), all(0x7C00));
  EXPECT_EQ(write(Type::float16, -1e30F), all(0xFC00));
  EXPECT_EQ(write(Type::bfloat16, 3.4e38F), all(0x7F80));
  const auto full_nan = std::bit_cast<float>(0x7FFFFFFF);  // rounding it up would carry into the sign
  for (const uint16_t pattern : write(Type::float16, full_nan)) EXPECT_GT(pattern & 0x7FFF, 0x7C00);
  for (const uint16_t pattern : write(Type::bfloat16, full_nan)) EXPECT_GT(pattern & 0x7FFF, 0x7F80);
}

WRAPQ_ON_EACH_BACKEND(RoundingKernel);

}  // namespace
}  // namespace wrapq::kernels
