#include <ATen/ops/ones.h>

#include <array>

#include "fuzzing.h"
#include "wrapq/core/pipeline.h"
#include "wrapq/onnx/export.h"
#include "wrapq/onnx/inspect.h"
#include "wrapq/onnx/model.h"

namespace {

/// The passes are under test, and no runtime is.
struct NoRuntime : wrapq::Runtime {
  std::shared_ptr<Session> open(const wrapq::EncodedModel& /*model*/) override {
    wrapq::fail("nothing runs here.");
  }
};

}  // namespace

void read_input(std::string_view input) {
  const auto path = file_holding("model.onnx", input);
  constexpr std::array kPresets{"w8a8", "npu", "w4a16", "fp8", "int8", "q4f16", "fp16", ""};
  const std::string preset = kPresets.at(input.size() % kPresets.size());
  if (preset.empty()) {
    wrapq::inspect(path);
    wrapq::recover_recipe(path);
    return;
  }
  wrapq::OnnxModel model(path, std::make_shared<NoRuntime>());
  wrapq::Recipe recipe(preset);
  recipe.steps.clear();
  wrapq::prepare(model, recipe);
  for (const wrapq::Site* site : model.sites()) {
    if (site->observes() && !site->is_constant()) site->quantizer->observe(at::ones({1}));
  }
  wrapq::convert(model);
  wrapq::export_onnx(model, path.parent_path() / "quantized.onnx");
}
