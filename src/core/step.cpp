#include "wrapq/core/step.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>

#include "wrapq/core/pipeline.h"
#include "wrapq/core/registry.h"

namespace wrapq {
namespace {

Registry<StepFactory>& step_registry() {
  // Never destroyed: a factory may hold objects of an interpreter that has already stopped.
  static auto* registry = new Registry<StepFactory>("step");
  return *registry;
}

/// Rounds some sites with no calibration, and leaves the rest in float.
class TrialRounding : public Tap {
 public:
  explicit TrialRounding(std::function<bool(const Site&)> chosen) : chosen_(std::move(chosen)) {}

  Tensor visit(const Site& site, const Tensor& x) override {
    return site.quantizer && chosen_(site) ? round_on_own_range(x, site.quantizer->spec()) : x;
  }

 private:
  std::function<bool(const Site&)> chosen_;
};

Tensor trial_output(Model& model, const Batch& batch, const std::function<bool(const Site&)>& chosen) {
  const DisabledScope unobserved(quantizers(model));
  const TrialRounding rounding(chosen);
  return model.run(copy_of(batch)).at(0).to(at::kFloat);
}

}  // namespace

bool register_step(const std::string& name, StepFactory factory) {
  step_registry().add(name, std::move(factory));
  return true;
}

std::shared_ptr<Step> make_step(const std::string& name) { return step_registry().find(name)(); }

double ModelFit::error(const std::function<bool(const Site&)>& chosen) {
  const Tensor sums = at::zeros({2}, at::kDouble);
  // One sample tells whether a change to every layer helps.
  if (!held_out.empty()) {
    const Batch sample = model.shortened(held_out.front());
    if (expected.empty()) expected.push_back(trial_output(model, sample, [](const Site&) { return false; }));
    sums[0] += trial_output(model, sample, chosen).sub(expected.front()).norm().square().item<double>();
    sums[1] += expected.front().norm().square().item<double>();
  }
  const Tensor total = peers.sum(sums);
  return (total[0] / total[1]).nan_to_num(0).item<double>();
}

void ModelFit::note(StepNote note) { model.preparation()->add_note(std::move(note)); }

}  // namespace wrapq
