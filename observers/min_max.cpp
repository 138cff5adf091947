#include "wrapq/observers/min_max.h"

#include "core/known_range.h"
#include "observers/checks.h"

namespace wrapq {
namespace {

const bool kMinMaxRegistered =
    register_observer("minmax", [](const Spec& spec) { return std::make_shared<MinMaxObserver>(spec); });

}  // namespace

MinMaxObserver::MinMaxObserver(const Spec& spec) : spec_(observers::with_granularity(spec)) {
  observers::refuse_unknown_options(spec, "minmax");
}

void MinMaxObserver::observe(const Tensor& x) {
  if (x.numel() > 0) widen(KnownRange::of_slices(x, spec_));
}

void MinMaxObserver::widen(const Range& range) {
  const auto& seen = seen_.low.defined() ? seen_ : range;
  const auto shape = observers::common_shape(seen.low, range.low);
  const auto fit = [&](const Tensor& bound) { return bound.to(seen.low.device()).reshape(shape); };
  // These two keep a NaN, so that it is found later without waiting for the device now.
  seen_ = {fit(seen.low).minimum(fit(range.low)), fit(seen.high).maximum(fit(range.high))};
}

Range MinMaxObserver::range(const Spec& /*spec*/) const { return observers::finished_range(seen_); }

TensorMap MinMaxObserver::state() const {
  if (!seen_.low.defined()) return {};
  return {{"low", seen_.low.clone()}, {"high", seen_.high.clone()}};
}

void MinMaxObserver::merge(const TensorMap& state) {
  if (state.empty()) return;
  observers::check_state(state, {"low", "high"});
  widen(observers::range_in_state(state));
}

void MinMaxObserver::reset() { seen_ = {}; }

}  // namespace wrapq
