// SmoothQuant (Xiao et al., 2023) and centring: channel k of the input becomes (x - centre) / f, with
// f = size(x)^a / size(w)^(1 - a), and the weight and bias undo that.
#include <ATen/TensorOperators.h>

#include "steps/choice.h"
#include "wrapq/core/error.h"

namespace wrapq {
namespace {

/// No channel moves further than this from the typical one, so that half types hold the result.
constexpr double kWidestFactor = 1000;

/// Sizes relative to the typical channel's. A dead channel counts as small, not as nothing.
Tensor relative_sizes(const Tensor& sizes, const Group& group, double least = 0.01) {
  const Tensor tied = group.tie ? group.tie(sizes) : sizes;
  const Tensor typical = tied.masked_fill(tied == 0, NAN).nanmedian();
  return (tied / typical).nan_to_num(1).clamp_min(least);
}

class Smooth : public Step {
 public:
  Phase phase() const override { return Phase::conditioning; }

  void on_group(GroupFit& fit) override {
    const ChannelStatistics& channels = fit.statistics();
    const Tensor mix = fit.conditioning.mix;
    const Range weights = min_max(fit.weight(), Granularity::channel, 1);
    const Tensor weight_peaks = relative_sizes(weights.high.maximum(-weights.low).flatten(), fit.group());
    const Tensor weight_norms = relative_sizes(fit.weight().square().sum(0).sqrt(), fit.group());

    // A channel that is quiet in these samples may fire on others. Raised, it would pass a fixed range.
    const bool has_fixed_range = fit.input_spec() != nullptr && !fit.input_spec()->dynamic;
    const double least_size = has_fixed_range ? 1 : 0.01;

    const auto factor_for = [&](const Tensor& centre, bool by_peaks, double strength) {
      const Tensor shift = centre.defined() ? centre : channels.mean * 0;
      const Tensor sizes = by_peaks ? (channels.high - shift).maximum(shift - channels.low)
                                    : (channels.mean_square - shift.square()).clamp_min(0).sqrt();
      const Tensor factor = relative_sizes(sizes, fit.group(), least_size).pow(strength) /
                            (by_peaks ? weight_peaks : weight_norms).pow(1 - strength);
      return factor.clamp(1 / kWidestFactor, kWidestFactor);
    };

    // Peaks decide an integer range. Mean squares decide the error of a float format, or of a mixed input.
    ConditioningChoice choice(fit, "smooth", {.mix = mix});
    std::optional<std::pair<bool, double>> best;
    for (const auto& way :
         {std::pair{true, 0.35}, {true, 0.5}, {true, 0.65}, {true, 0.8}, {false, 0.3}, {false, 0.5}}) {
      if (way.first && way.second > 0.5 && fit.input_spec() == nullptr) continue;
      const std::string detail =
          fmt::format("{} at strength {}", way.first ? "peaks" : "mean squares", way.second);
      if (choice.offer({.factor = factor_for({}, way.first, way.second), .mix = mix}, detail)) best = way;
    }
    choice.offer({channels.mean, best ? factor_for(channels.mean, best->first, best->second) : Tensor(), mix},
                 best ? "centred, " + choice.note().detail : "centred");
    choice.adopt();
  }
};

const bool kSmoothRegistered = register_step("smooth", [] { return std::make_shared<Smooth>(); });

}  // namespace
}  // namespace wrapq
