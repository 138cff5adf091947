#include <gmock/gmock.h>
#include <torch/torch.h>

#include "wrapq/core/gemm.h"
#include "wrapq/wrappers/conv.h"
#include "wrapq/wrappers/linear.h"
#include "wrapq/wrappers/module_model.h"

namespace wrapq {
namespace {

namespace nn = torch::nn;

class Layers : public testing::Test {
 protected:
  Layers() { torch::manual_seed(0); }

  torch::NoGradGuard no_gradients;
};

template <class Module>
void round_plainly(const Module& module, const Tensor& x, const std::string& target = "onnxruntime") {
  Recipe recipe("w8a8", target);
  recipe.steps.clear();
  prepare(module, recipe);
  calibrate(module, std::vector{x});
  convert(module);
}

double relative_error(const Tensor& expected, const Tensor& actual) {
  EXPECT_EQ(expected.sizes(), actual.sizes());
  return ((actual - expected).norm() / expected.norm()).item<double>();
}

/// The layer's output from its codes, with every sum in int64.
Tensor slow_integer_linear(const Layer& layer, const Tensor& x) {
  const Quantizer& input = *layer.input_site.quantizer;
  const Quantizer& weight = *layer.weight_site.quantizer;
  const Format format = Format::named(input.spec().format);
  const Tensor codes =
      ((x / input.scale()).round() + input.zero_point()).clamp(format.lowest(), format.highest());
  const Tensor sums =
      ((codes - input.zero_point()).to(at::kLong).unsqueeze(-2) * weight.codes().to(at::kLong)).sum(-1);
  return sums.to(at::kDouble) * input.scale() * weight.scale().flatten() + layer.bias;
}

/// Whether `work` calls oneDNN's integer product.
bool uses_integer_gemm(const std::function<void()>& work) {
  static bool seen = false;
  seen = false;
  const auto callback =
      at::addThreadLocalCallback(at::RecordFunctionCallback([](const at::RecordFunction& op) {
        seen = seen || std::string_view(op.name()) == "onednn::qlinear_pointwise";
        return std::unique_ptr<at::ObserverContext>();
      }));
  work();
  at::removeCallback(callback);
  return seen;
}

TEST_F(Layers, IntegerLinearMatchesTheSlowFormula) {
  for (const std::string target : {"onnxruntime", "tensorrt"}) {
    for (const int64_t width : {1, 7, 64, 301}) {
      SCOPED_TRACE(fmt::format("{}, {} wide", target, width));
      QuantLinear layer(nn::Linear(width, 19));
      round_plainly(layer, torch::randn({32, width}) + 1, target);
      // Wider than the calibration, so that some inputs saturate.
      const Tensor x = torch::randn({3, 5, width}) * 3;
      Tensor output;
      const bool is_exact = has_exact_integer_gemm(/*bounded_codes=*/target == "onnxruntime");
      EXPECT_EQ(uses_integer_gemm([&] { output = layer(x); }), is_exact);
      EXPECT_LT(relative_error(slow_integer_linear(*layer->layer(), x), output), 1e-6);
    }
  }
}

TEST_F(Layers, NeighbouringCodesStayBoundedWhenWeightsGrow) {
  QuantLinear layer(torch::rand({8, 64}), torch::zeros({8}));
  const Tensor x = torch::ones({4, 64});
  round_plainly(layer, x);
  for (const double growth : {1.0, 3.0, -1.0}) {
    layer->layer()->weight.mul_(growth);
    const Tensor output = layer(x);
    const Tensor sums = layer->layer()->weight_site.quantizer->codes().view({8, 32, 2}).sum(-1);
    EXPECT_THAT(sums.abs().max().item<int>(), testing::AllOf(testing::Ge(126), testing::Le(128)));
    EXPECT_LT(relative_error(slow_integer_linear(*layer->layer(), x), output), 1e-6);
  }
}

template <class Conv>
void expect_same_convolution(Conv conv, at::IntArrayRef shape) {
  SCOPED_TRACE(c10::str(*conv));
  const Tensor x = torch::randn(shape);
  QuantConv wrapped(conv);
  EXPECT_LT(relative_error(conv(x), wrapped(x)), 1e-6);
  EXPECT_LT(relative_error(conv(x)[0], wrapped(x[0])), 1e-6);
  round_plainly(wrapped, x);
  EXPECT_THAT(relative_error(conv(x), wrapped(x)), testing::AllOf(testing::Gt(1e-3), testing::Lt(0.03)));
}

TEST_F(Layers, ConvolutionsMatchTorchs) {
  expect_same_convolution(nn::Conv1d(nn::Conv1dOptions(4, 6, 3).stride(2).padding(1).groups(2)), {2, 4, 11});
  expect_same_convolution(nn::Conv2d(nn::Conv2dOptions(3, 4, {3, 2}).dilation({2, 1}).bias(false)),
                          {2, 3, 9, 8});
  expect_same_convolution(nn::Conv3d(nn::Conv3dOptions(2, 4, 2).padding(torch::kValid)), {2, 2, 4, 5, 6});
}

TEST_F(Layers, TransposedConvolutionsMatchTorchs) {
  expect_same_convolution(
      nn::ConvTranspose1d(nn::ConvTranspose1dOptions(4, 6, 3).stride(2).output_padding(1)), {2, 4, 9});
  expect_same_convolution(nn::ConvTranspose2d(nn::ConvTranspose2dOptions(4, 6, 3).padding({1, 0}).groups(2)),
                          {2, 4, 5, 6});
  expect_same_convolution(nn::ConvTranspose3d(nn::ConvTranspose3dOptions(2, 3, 2).dilation(2)),
                          {2, 2, 3, 4, 5});
}

TEST_F(Layers, EveryPaddingModeMatchesTorchs) {
  using Mode = nn::Conv2dOptions::padding_mode_t;
  for (const Mode& mode :
       std::vector<Mode>{torch::kZeros, torch::kReflect, torch::kReplicate, torch::kCircular}) {
    expect_same_convolution(nn::Conv2d(nn::Conv2dOptions(3, 4, 3).padding({1, 2}).padding_mode(mode)),
                            {2, 3, 7, 8});
    // An even kernel pads one side more than the other.
    expect_same_convolution(nn::Conv2d(nn::Conv2dOptions(3, 4, 4).padding(torch::kSame).padding_mode(mode)),
                            {2, 3, 7, 8});
  }
  expect_same_convolution(nn::Conv2d(nn::Conv2dOptions(3, 4, {2, 5}).padding(torch::kSame).dilation({3, 1})),
                          {2, 3, 7, 8});
}

struct PartlyWrapped : nn::Module {
  Tensor forward(const Tensor& x) { return bare(wrapped(x).relu()); }

  QuantLinear wrapped = register_module("wrapped", QuantLinear(nn::Linear(8, 16)));
  nn::Linear bare = register_module("bare", nn::Linear(16, 4));
};

struct KeptWarnings : c10::WarningHandler {
  void process(const c10::Warning& warning) override { messages.push_back(warning.msg()); }

  std::vector<std::string> messages;
};

TEST_F(Layers, ABareLayerIsNamedUnlessSkippedAndStaysInFloat) {
  KeptWarnings warnings;
  const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
  Recipe skipping;
  skipping.skip = {"bare"};
  prepare(std::make_shared<PartlyWrapped>(), skipping);
  EXPECT_THAT(warnings.messages, testing::IsEmpty());

  const auto module = std::make_shared<PartlyWrapped>();
  const Tensor x = torch::randn({64, 8});
  const Tensor expected = module->forward(x);
  prepare(module, Recipe());
  calibrate(module, x.split(8));
  convert(module);
  EXPECT_THAT(warnings.messages, testing::ElementsAre(testing::HasSubstr("bare")));
  std::vector<std::string> names;
  for (const auto& quantizer : quantizers(module)) names.push_back(quantizer->name());
  EXPECT_THAT(names, testing::ElementsAre("wrapped.input_quantizer", "wrapped.weight_quantizer"));
  EXPECT_THAT(relative_error(expected, module->forward(x)),
              testing::AllOf(testing::Gt(1e-4), testing::Lt(0.03)));
}

}  // namespace
}  // namespace wrapq
