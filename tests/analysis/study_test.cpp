#include "wrapq/analysis/study.h"

#include <gmock/gmock.h>
#include <torch/torch.h>

#include "wrapq/wrappers/linear.h"
#include "wrapq/wrappers/module_model.h"

namespace wrapq {
namespace {

/// One channel between its layers is 300 times the rest.
struct SpoiltPair : torch::nn::Module {
  SpoiltPair() {
    const torch::NoGradGuard no_gradients;
    torch::manual_seed(0);
    torch::nn::Linear writer(32, 32);
    torch::nn::Linear reader(32, 32);
    writer->weight.select(0, 5).mul_(300);
    reader->weight.select(1, 5).div_(300);
    first = register_module("first", QuantLinear(writer));
    second = register_module("second", QuantLinear(reader));
  }

  Tensor forward(const Tensor& x) { return second(first(x)); }

  QuantLinear first = nullptr;
  QuantLinear second = nullptr;
};

TEST(Studies, TraceAnOutlierToItsPart) {
  torch::manual_seed(1);
  const auto rows = [] { return std::vector<Batch>{torch::randn({256, 32}), torch::randn({256, 32})}; };
  const auto make = [] { return std::make_shared<ModuleModel>(as_model(std::make_shared<SpoiltPair>())); };
  const std::vector<Batch> calibration = rows();
  Recipe recipe;
  recipe.steps.clear();

  const Study found = study(subject_of(make, calibration, rows()), recipe);
  ASSERT_EQ(found.parts.size(), 2);
  EXPECT_EQ(found.parts[1].name, "second");
  EXPECT_GT(found.parts[0].sqnr_db, found.parts[1].sqnr_db + 10);
}

}  // namespace
}  // namespace wrapq
