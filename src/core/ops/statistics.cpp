// min_max and histogram.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/full.h>

#include "core/ops/backend.h"
#include "core/ops/launch.h"
#include "core/ops/slicing.h"
#include "wrapq/core/error.h"
#include "wrapq/core/spec.h"

namespace wrapq::ops {
namespace {

/// Checks the arguments of min_max, and gives the shape of its bounds.
at::SymDimVector bounds_shape(const Tensor& x, Granularity granularity, int64_t axis, int64_t group_size) {
  check_float_type("min_max", "x", x.scalar_type());
  if (granularity == Granularity::tensor) return {};
  axis = checked_axis("min_max", x, granularity == Granularity::channel ? axis : -1);
  if (granularity == Granularity::channel) {
    at::SymDimVector shape(x.dim(), 1);
    shape[axis] = x.sym_size(axis);
    return shape;
  }
  at::SymDimVector shape(x.sym_sizes().begin(), x.sym_sizes().end());
  if (granularity == Granularity::token) {
    shape.back() = 1;
    return shape;
  }
  if (group_size < 1 || group_size > INT32_MAX) {
    fail("min_max: groups cannot have {} elements. Pass a group_size from 1 to {}.", group_size, INT32_MAX);
  }
  shape.back() = (shape.back() + (group_size - 1)) / group_size;
  return shape;
}

void check_histogram(const Tensor& x, const Tensor& counts) {
  check_float_type("histogram", "x", x.scalar_type());
  if (counts.scalar_type() != at::kLong || counts.dim() != 1 || counts.sym_size(0) != kHistogramBins ||
      !counts.is_contiguous()) {
    fail(
        "histogram: counts must be a contiguous int64 vector of {} bins, not {} with {} axes and {} "
        "elements. "
        "Start from zeros of that shape.",
        kHistogramBins, type_name(counts.scalar_type()), counts.dim(), c10::str(counts.sym_numel()));
  }
  if (counts.device() != x.device()) {
    fail("histogram: x is on {}, but counts on {}. Keep both on one device.", x.device().str(),
         counts.device().str());
  }
}

}  // namespace

TensorPair compute_min_max(const Tensor& x, std::string_view name, int64_t axis, int64_t group_size) {
  const at::AutoDispatchBelowADInplaceOrView no_gradients;
  const Granularity granularity = granularity_named(name);
  const at::SymDimVector symbolic_shape = bounds_shape(x, granularity, axis, group_size);
  const at::IntArrayRef shape = c10::asIntArrayRefUnchecked(symbolic_shape);
  const auto options = x.options().dtype(at::kFloat);
  if (x.numel() == 0) return {at::full(shape, INFINITY, options), at::full(shape, -INFINITY, options)};

  const bool by_rows = granularity == Granularity::token || granularity == Granularity::group;
  const Slicing slicing(shape.empty() ? at::DimVector(x.dim(), 1) : at::DimVector(shape),
                        granularity == Granularity::group ? group_size : 0);
  const Walk walk = walk_of(x, slicing, by_rows);
  const auto allocate = [&] {
    return by_rows ? at::empty_permuted(shape, walk.order, options) : at::empty(shape, options);
  };
  const Tensor low = allocate();
  const Tensor high = allocate();
  launch_min_max(walk.x, walk.layout, low, high);
  return {low.contiguous(), high.contiguous()};
}

TensorPair infer_min_max(const Tensor& x, std::string_view granularity, int64_t axis, int64_t group_size) {
  const at::SymDimVector shape = bounds_shape(x, granularity_named(granularity), axis, group_size);
  const auto options = x.options().dtype(at::kFloat);
  return {at::empty_symint(shape, options), at::empty_symint(shape, options)};
}

void compute_histogram(const Tensor& x, const Tensor& counts) {
  const at::AutoDispatchBelowADInplaceOrView no_gradients;
  check_histogram(x, counts);
  if (x.numel() > 0) launch_histogram(dense(x), counts);
}

bool counts_with_range(const Tensor& x) {
  const at::ScalarType type = x.scalar_type();
  return x.is_cuda() && (type == at::kFloat || type == at::kHalf || type == at::kBFloat16) && !x.is_neg() &&
         !at::isTensorSubclassLike(x);
}

Range histogram_and_range(const Tensor& x, const Tensor& counts) {
  const at::AutoDispatchBelowADInplaceOrView no_gradients;
  check_histogram(x, counts);
  const auto options = x.options().dtype(at::kFloat);
  Range range{at::empty({}, options), at::empty({}, options)};
  launch_histogram_and_range(dense(x), counts, range);
  return range;
}

void infer_histogram(const Tensor& x, const Tensor& counts) { check_histogram(x, counts); }

}  // namespace wrapq::ops
