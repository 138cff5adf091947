#include "wrapq/core/checkpoint.h"

#include <torch/torch.h>

#include "support/refusal.h"
#include "support/scratch_folder.h"
#include "wrapq/core/presets.h"
#include "wrapq/wrappers/linear.h"
#include "wrapq/wrappers/module_model.h"

namespace wrapq {
namespace {

struct SavedNet : torch::nn::Module {
  explicit SavedNet(int64_t hidden = 64, int64_t gains = 8)
      : first(register_module("first", QuantLinear(torch::nn::Linear(32, hidden)))),
        second(register_module("second", QuantLinear(torch::nn::Linear(hidden, 8)))),
        gain(register_parameter("gain", torch::rand({gains}))) {}

  Tensor forward(const Tensor& x) { return second(first(x).relu()) * gain.sum(); }

  QuantLinear first;
  QuantLinear second;
  Tensor gain;
};

class Checkpoint : public testing::TestWithParam<const char*> {
 protected:
  Checkpoint() {
    torch::manual_seed(0);
    x_ = torch::randn({200, 32}) * torch::logspace(-1, 1, 32) + 3;
    saved_ = std::make_shared<SavedNet>();
    prepare(saved_, Recipe(GetParam()));
    calibrate(saved_, x_.chunk(5));
    convert(saved_);
    save(saved_, folder_.path());
  }

  torch::NoGradGuard no_gradients_;
  ScratchFolder folder_;
  Tensor x_;
  std::shared_ptr<SavedNet> saved_;
};

TEST_P(Checkpoint, GivesAModelWithOtherWeightsTheSavedOutputs) {
  const auto loaded = std::make_shared<SavedNet>();
  load(folder_.path(), loaded);
  EXPECT_TRUE(loaded->forward(x_).equal(saved_->forward(x_)));
  EXPECT_EQ(step_notes(loaded).size(), step_notes(saved_).size());
  EXPECT_REFUSED(load(folder_.path(), loaded), "already prepared");
}

TEST_P(Checkpoint, LeavesAnotherArchitectureAsItWas) {
  for (const auto& other : {std::make_shared<SavedNet>(128), std::make_shared<SavedNet>(64, 9)}) {
    const Tensor before = other->forward(x_);
    EXPECT_REFUSED(load(folder_.path(), other), "saved");
    EXPECT_TRUE(other->forward(x_).equal(before));
    EXPECT_TRUE(quantizers(other).empty());
    EXPECT_REFUSED(save(other, folder_.path()), "not converted");
  }
}

INSTANTIATE_TEST_SUITE_P(Presets, Checkpoint, testing::Values("w8a8", "w4a16", "fp8"));

TEST(Presets, FollowAChangeOfTarget) {
  for (const std::string& preset : Recipe::presets()) {
    EXPECT_TRUE(with_target(Recipe(preset), "tensorrt") == Recipe(preset, "tensorrt")) << preset;
    EXPECT_TRUE(with_target(Recipe(preset, "tensorrt"), "onnxruntime") == Recipe(preset, "onnxruntime"))
        << preset;
  }
}

}  // namespace
}  // namespace wrapq
