#include <gmock/gmock.h>
#include <torch/torch.h>

#include "support/refusal.h"
#include "support/scratch_folder.h"
#include "wrapq/analysis/quantizer_table.h"
#include "wrapq/core/structure.h"
#include "wrapq/wrappers/linear.h"
#include "wrapq/wrappers/module_model.h"

namespace wrapq {
namespace {

struct Perceptron : torch::nn::Module {
  Tensor forward(const Tensor& x) { return second(first(x).relu()); }

  QuantLinear first = register_module("first", QuantLinear(torch::nn::Linear(16, 32)));
  QuantLinear second = register_module("second", QuantLinear(torch::nn::Linear(32, 8)));
};

std::shared_ptr<Perceptron> seeded_perceptron() {
  torch::manual_seed(0);
  return std::make_shared<Perceptron>();
}

void round_to_four_bits(const std::shared_ptr<Perceptron>& module, const Tensor& x) {
  Recipe recipe;
  recipe.steps.clear();
  recipe.weights = Spec{"int4"};
  recipe.inputs = Spec{"uint4"};
  prepare(module, recipe);
  calibrate(module, std::vector{x});
  convert(module);
}

TEST(Training, LowersTheErrorOfFourBits) {
  const auto module = seeded_perceptron();
  const Tensor x = torch::randn({512, 16});
  const Tensor wanted = module->forward(x).detach();
  const auto error = [&] { return torch::mse_loss(module->forward(x), wanted); };
  EXPECT_REFUSED(begin_training(module), "not converted");
  round_to_four_bits(module, x);
  const auto before = error().item<double>();
  const Tensor scale = quantizers(module).front()->scale().clone();

  torch::optim::Adam scales(begin_training(module), 1e-2);
  torch::optim::Adam weights(module->parameters(), 1e-3);
  for (int step = 0; step < 100; ++step) {
    scales.zero_grad();
    weights.zero_grad();
    error().backward();
    scales.step();
    weights.step();
  }
  EXPECT_THAT(quantizer_table(quantizers(module)), testing::HasSubstr("training"));
  end_training(module);
  EXPECT_LT(error().item<double>(), 0.75 * before);
  EXPECT_FALSE(quantizers(module).front()->scale().equal(scale));
}

TEST(Snapshots, MakeAFloatTwinTheSame) {
  const torch::NoGradGuard no_gradients;
  const auto module = seeded_perceptron();
  const auto twin = seeded_perceptron();
  const Tensor x = torch::randn({64, 16});
  round_to_four_bits(module, x);
  auto source = as_model(module);
  auto target = as_model(twin);
  EXPECT_REFUSED(restore(target, {snapshot(source).description, {}}), "is missing");
  EXPECT_TRUE(quantizers(twin).empty());
  restore(target, snapshot(source));
  EXPECT_TRUE(twin->forward(x).equal(module->forward(x)));
}

TEST(Patterns, MatchByClass) {
  const auto module = seeded_perceptron();
  Recipe recipe;
  recipe.skip = {"<Linear>.input_quantizer", "<Perceptron>.second"};
  prepare(module, recipe);
  ASSERT_EQ(quantizers(module).size(), 1);
  EXPECT_EQ(quantizers(module).front()->name(), "first.weight_quantizer");
}

TEST(Folding, MakesALayerComputeItsBatchNorm) {
  const torch::NoGradGuard no_gradients;
  const auto module = seeded_perceptron();
  const Tensor x = torch::randn({64, 16});
  const BatchNormTerms norm{"norm", torch::randn({8}), torch::rand({8}) + 1, torch::randn({8}),
                            torch::randn({8})};
  const Tensor expected =
      torch::batch_norm(module->forward(x), norm.gain, norm.shift, norm.mean, norm.variance,
                        /*training=*/false, 0, norm.epsilon, /*cudnn_enabled=*/false);
  EXPECT_REFUSED(fold_batch_norm(*module->first->layer(), norm), "32 outputs");
  fold_batch_norm(*module->second->layer(), norm);
  EXPECT_TRUE(module->forward(x).allclose(expected, 1e-5, 1e-5));

  const ScratchFolder folder;
  round_to_four_bits(module, x);
  save(module, folder.path());
  EXPECT_REFUSED(load(folder.path(), seeded_perceptron()), "batch norm folded");
}

}  // namespace
}  // namespace wrapq
