// Bias correction (Nagel et al., 2019): the mean error that rounding leaves in a layer's output moves into
// its bias.
#include <ATen/TensorOperators.h>

#include "steps/choice.h"

namespace wrapq {
namespace {

class CorrectBias : public Step {
 public:
  void on_group(GroupFit& fit) override {
    if (fit.weight_spec() == nullptr) return;
    const Moments& moments = fit.moments();
    for (Layer* layer : fit.group().layers) {
      if (!layer->weight_site.quantizer || !layer->weight_site.quantizer->enabled) continue;
      if (layer->target->keeps_architecture && !layer->bias.defined()) continue;
      const auto [first, end] = fit.rows_of(*layer);
      const Tensor rounded = fit.rounded(*layer);
      const Tensor correction = moments.mean_miss.slice(0, first, end) -
                                (rounded - fit.weight().slice(0, first, end)).mv(moments.mean_input);
      const double before = fit.error(*layer, rounded);
      const double after = fit.error(*layer, rounded, correction);
      const double added =
          layer->float_bias().defined() ? 0 : kOperationsInPass / static_cast<double>(rounded.size(1));
      const bool applied = after * kLeastGain * price_of(added) < before;
      if (applied) layer->bias_correction = correction.cpu();
      fit.note({"correct_bias", layer->name, applied,
                applied ? "mean error moved into the bias" : "no gain worth its cost", before, after});
    }
  }
};

const bool kCorrectBiasRegistered =
    register_step("correct_bias", [] { return std::make_shared<CorrectBias>(); });

}  // namespace
}  // namespace wrapq
