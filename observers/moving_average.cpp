#include "wrapq/observers/moving_average.h"

#include <ATen/ops/zeros_like.h>

#include "core/known_range.h"
#include "observers/checks.h"
#include "wrapq/core/error.h"

namespace wrapq {
namespace {

const bool kMovingAverageRegistered = register_observer(
    "moving_average", [](const Spec& spec) { return std::make_shared<MovingAverageObserver>(spec); });

}  // namespace

MovingAverageObserver::MovingAverageObserver(const Spec& spec)
    : spec_(observers::with_granularity(spec)),
      momentum_(observers::bounded_option(spec, "momentum", 0.1, 0, 1)) {
  observers::refuse_unknown_options(spec, "moving_average", {"momentum"});
}

void MovingAverageObserver::observe(const Tensor& x) {
  if (x.numel() == 0) return;
  const auto [low, high] = KnownRange::of_slices(x, spec_);
  const auto empty = low.gt(high);
  blend({low.masked_fill(empty, 0), high.masked_fill(empty, 0)}, empty.logical_not().to(at::kFloat),
        momentum_);
}

void MovingAverageObserver::blend(const Range& range, const Tensor& batches, std::optional<double> momentum) {
  if (!batches_.defined()) batches_ = average_.low = average_.high = at::zeros_like(batches);
  const auto shape = observers::common_shape(batches_, batches);
  const auto fit = [&](const Tensor& values) { return values.to(batches_.device()).reshape(shape); };
  const auto before = fit(batches_);
  const auto added = fit(batches);
  // A slice's first batch counts in full, and one that it was empty in not at all.
  const auto weight =
      momentum ? added.where(before.eq(0), added.mul(*momentum)) : added.div(before.add(added).clamp_min(1));
  const auto towards = [&](const Tensor& from, const Tensor& to) { return fit(from).lerp(fit(to), weight); };
  average_ = {towards(average_.low, range.low), towards(average_.high, range.high)};
  batches_ = before.add(added);
}

Range MovingAverageObserver::range(const Spec& /*spec*/) const { return observers::finished_range(average_); }

TensorMap MovingAverageObserver::state() const {
  if (!batches_.defined()) return {};
  return {{"low", average_.low.clone()}, {"high", average_.high.clone()}, {"batches", batches_.clone()}};
}

void MovingAverageObserver::merge(const TensorMap& state) {
  if (state.empty()) return;
  observers::check_state(state, {"low", "high", "batches"});
  const auto range = observers::range_in_state(state);
  const auto& batches = state.at("batches");
  if (batches.sizes() != range.low.sizes()) fail("merge: 'batches' must have the shape of 'low' and 'high'.");
  blend(range, batches.to(at::kFloat), std::nullopt);
}

void MovingAverageObserver::reset() {
  average_ = {};
  batches_.reset();
}

}  // namespace wrapq
