// Runs the docs' C++ examples. The build cuts them out of the pages.
#include <gmock/gmock.h>
#include <torch/torch.h>
#include <wrapq/core/files.h>
#include <wrapq/wrapq.h>

#include <iostream>

#include "support/scratch_folder.h"

namespace {

class DocsExample : public testing::Test {
 protected:
  DocsExample() { std::filesystem::current_path(scratch_.path()); }
  ~DocsExample() override { std::filesystem::current_path(before_); }

  static bool wrote(const char* name) { return std::filesystem::exists(name); }

  const std::filesystem::path folder = WRAPQ_STORED "/float";
  const at::Tensor ids = torch::arange(16).unsqueeze(0);
  const std::vector<at::Tensor> batches = torch::arange(128).square().remainder(31).view({8, 16}).split(1);

 private:
  wrapq::ScratchFolder scratch_;
  std::filesystem::path before_ = std::filesystem::current_path();
};

TEST_F(DocsExample, ThePipeline) {
#include "cpp-1.inc"
  EXPECT_TRUE(wrote("model.onnx") && wrote("checkpoint/wrapq.json"));
}

TEST_F(DocsExample, AModuleIsTrainedAndExported) {
#include "cpp-2.inc"
  const auto module = std::make_shared<Gated>();
  const auto example = torch::randn({64, 64});
  wrapq::prepare(module, wrapq::Recipe());
  wrapq::calibrate(module, example.split(8));
  wrapq::convert(module);
#include "cpp-3.inc"
  const auto text_model = wrapq::QuantTextModel::from_pretrained(folder);
#include "export-1.inc"
  EXPECT_TRUE(wrote("model.onnx") && wrote("module.onnx"));
}

TEST_F(DocsExample, AStepAndAnObserver) {
#include "extending-1.inc"
#include "extending-2.inc"
#include "observers-1.inc"
  wrapq::Recipe recipe;
  recipe.steps = {"balance"};
  recipe.inputs = spec;
  recipe.overrides = {{"*.o_proj.input_quantizer", {.observer = "half_peak"}}};
  const auto model = wrapq::QuantTextModel::from_pretrained(folder);
  wrapq::prepare(model, recipe);
  wrapq::calibrate(model, batches);
  wrapq::convert(model);
  EXPECT_EQ(wrapq::step_notes(model).front().step, "balance");
}

TEST_F(DocsExample, ACheckpointForServing) {
#include "targets-1.inc"
  EXPECT_TRUE(wrote("served/model.safetensors"));
}

}  // namespace
