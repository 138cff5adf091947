#include "wrapq/onnx/export.h"

#include <ATen/ops/linspace.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include "wrapq/core/files.h"
#include "wrapq/wrappers/linear.h"

namespace wrapq {
namespace {

using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

Tensor ramp(int64_t rows, int64_t columns) {
  return at::linspace(-1, 1, rows * columns).view({rows, columns});
}

struct UsersModule : torch::nn::Module {
  Tensor forward(const Tensor& x) {
    const auto hidden = first(x).relu_();
    return second(sorts ? hidden.msort() : hidden) + x;
  }

  QuantLinear first = register_module("first", QuantLinear(ramp(6, 4), ramp(1, 6).flatten()));
  QuantLinear second = register_module("second", QuantLinear(ramp(4, 6)));
  bool sorts = false;
};

class ExportOnnx : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove(path); }

  std::shared_ptr<UsersModule> module = std::make_shared<UsersModule>();
  Tensor example = ramp(3, 4);
  std::filesystem::path path =
      std::filesystem::path(testing::TempDir()) / fmt::format("wrapq-{}.onnx", getpid());
};

TEST_F(ExportOnnx, WritesAConvertedModuleWithItsQuantizers) {
  prepare(module, Recipe("w8a8"));
  calibrate(module, std::vector{example});
  convert(module);
  const auto result = export_onnx(module, path, example);

  const auto bytes = read_text(path, 1 << 20);
  EXPECT_EQ(result.files, std::vector{path});
  EXPECT_EQ(result.bytes, std::ssize(bytes));
  for (const char* name : {"first/QuantizeLinear", "second/MatMul", "Relu", "batch_size"}) {
    EXPECT_THAT(bytes, HasSubstr(name));
  }
  const auto codes = module->second->layer()->weight_site.quantizer->codes().t().contiguous();
  EXPECT_THAT(bytes,
              HasSubstr(std::string(static_cast<const char*>(codes.const_data_ptr()), codes.nbytes())));
}

TEST_F(ExportOnnx, WritesAnUnpreparedModuleInFloat) {
  export_onnx(module, path, example);
  EXPECT_THAT(read_text(path, 1 << 20),
              testing::AllOf(HasSubstr("first.weight"), Not(HasSubstr("uantizeLinear"))));
}

TEST_F(ExportOnnx, NamesAnUnknownOpAndWritesNothing) {
  module->sorts = true;
  EXPECT_THAT([&] { export_onnx(module, path, example); }, ThrowsMessage<Error>(HasSubstr("aten::msort")));
  EXPECT_FALSE(std::filesystem::exists(path));
}

TEST_F(ExportOnnx, NeedsAnExample) {
  EXPECT_THAT([&] { export_onnx(module, path); }, ThrowsMessage<Error>(HasSubstr("needs an example")));
}

}  // namespace
}  // namespace wrapq
