#include "wrapq/observers/mse.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/ones_like.h>

#include <limits>

#include "observers/checks.h"
#include "observers/range_search.h"

namespace wrapq {
namespace {

const bool kMseRegistered =
    register_observer("mse", [](const Spec& spec) { return std::make_shared<MseObserver>(spec); });

/// The squared error of a histogram's values, integrated over each bin.
///
/// Rounding one point a bin would not do: near the peak a bin is as wide as a step of int8, or 256 of int16.
/// If a bin's edges lie a and b from their levels, which are `gap` apart, its integral is
/// (b^3 - a^3) / 3 + gap step^2 / 12.
class HistogramError {
 public:
  explicit HistogramError(const observers::Distribution& data) : data_(data) {
    const Eigen::ArrayXd widths = (data.upper - data.lower).cast<double>();
    inverse_widths_ = (widths > 0).select(widths.inverse(), 0);
  }

  double operator()(const observers::Grid& grid) const {
    const Eigen::ArrayXf lower_levels = grid.round(data_.lower);
    const Eigen::ArrayXf upper_levels = grid.round(data_.upper);
    const Eigen::ArrayXd a = (data_.lower - lower_levels).cast<double>();
    const Eigen::ArrayXd b = (data_.upper - upper_levels).cast<double>();
    const Eigen::ArrayXd gaps = (upper_levels - lower_levels).cast<double>();
    const auto crossed = gaps * inverse_widths_;
    // b - a is the width less the gap. Dividing it out spares narrow bins a difference of cubes.
    const double ends = (data_.counts * (1 - crossed) * (a * (a + b) + b.square())).sum() / 3;
    // The other formats' steps are wider than a bin, so a gap there is one step.
    const double steps = grid.format.is_integer() ? (data_.counts * crossed).sum() * grid.scale * grid.scale
                                                  : (data_.counts * crossed * gaps.square()).sum();
    return ends + steps / 12;
  }

 private:
  const observers::Distribution& data_;
  Eigen::ArrayXd inverse_widths_;
};

/// Sums `values` over each slice, to the shape of a range.
Tensor slice_sums(const Tensor& values, const Spec& spec, at::IntArrayRef shape) {
  if (spec.granularity != Granularity::group) return values.sum_to_size(shape);
  const auto width = values.size(-1);
  const auto groups = shape.back();
  const auto size = std::min(spec.group_size, width);
  const auto missing = groups * size - width;
  return (missing > 0 ? at::constant_pad_nd(values, {0, missing}) : values)
      .unflatten(-1, {groups, size})
      .sum(-1);
}

/// For each slice of one tensor, the shrunken range that rounds it best.
Range least_error_range(const Tensor& x, const Spec& spec) {
  // Down to a fifth of the range, which 2 bits can need; then around each slice's best.
  constexpr double kStep = 0.05;
  constexpr int kSteps = 16;
  constexpr int kSubsteps = 4;

  const auto whole = slice_range(x, spec);
  const auto empty = whole.low.gt(whole.high);
  const auto low = whole.low.masked_fill(empty, 0);
  const auto high = whole.high.masked_fill(empty, 0);
  // Only mask values lie below every slice's range.
  const auto values = x.to(at::kFloat).masked_fill(x.lt(whole.low.min()), 0).contiguous();
  const auto shrunk = [&](const Tensor& factor) {
    return Range{low.mul(factor).clamp(low, high), high.mul(factor).clamp(low, high)};
  };

  auto best = at::ones_like(low);
  auto least = at::full_like(low, std::numeric_limits<float>::infinity());
  const auto consider = [&](const Tensor& factor) {
    const auto squares =
        fake_quantize(values, spec, scaling_for(shrunk(factor), spec)).sub_(values).square_();
    const auto error = slice_sums(squares, spec, low.sizes());
    best = factor.where(error.lt(least), best);
    least = least.fmin(error);
  };
  for (int i = 0; i <= kSteps; ++i) consider(at::full_like(low, 1 - i * kStep));
  const auto coarse = best;
  for (int i = kSubsteps - 1; i > -kSubsteps; --i) {
    if (i != 0) consider(coarse.add(i * kStep / kSubsteps));
  }
  const auto chosen = shrunk(best);
  return {whole.low.where(empty, chosen.low), whole.high.where(empty, chosen.high)};
}

}  // namespace

MseObserver::MseObserver(const Spec& spec)
    : spec_(observers::with_granularity(spec)), sliced_(spec_.granularity != Granularity::tensor) {
  observers::refuse_unknown_options(spec, "mse");
}

void MseObserver::observe(const Tensor& x) {
  if (!sliced_) {
    HistogramObserver::observe(x);
  } else if (x.numel() > 0) {
    widest_.widen(least_error_range(x.detach(), spec_));
  }
}

Range MseObserver::range(const Spec& spec) const {
  if (sliced_) return widest_.range(spec);
  const observers::Distribution data(*this, observers::Distribution::Values::non_zero);
  if (data.counts.size() < 2) return data.range(data.extremes);
  return data.range(observers::cheapest_bounds(data.extremes, spec, HistogramError(data)));
}

TensorMap MseObserver::state() const { return sliced_ ? widest_.state() : HistogramObserver::state(); }

void MseObserver::merge(const TensorMap& state) {
  if (sliced_) {
    widest_.merge(state);
  } else {
    HistogramObserver::merge(state);
  }
}

void MseObserver::reset() {
  HistogramObserver::reset();
  widest_.reset();
}

}  // namespace wrapq
