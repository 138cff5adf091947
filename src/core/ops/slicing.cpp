#include "core/ops/slicing.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "wrapq/core/error.h"

namespace wrapq::ops {
namespace {

[[noreturn]] void refuse_scale(std::string_view op, const Tensor& x, const Tensor& scale,
                               std::string_view advice) {
  fail("{}: a scale of shape [{}] does not fit a tensor of shape [{}]. {}", op,
       fmt::join(scale.sizes(), ", "), fmt::join(x.sizes(), ", "), advice);
}

/// The scale's shape at the rank of `x`.
at::DimVector aligned_shape(std::string_view op, const Tensor& x, const Tensor& scale,
                            std::optional<int64_t> axis) {
  at::DimVector shape(x.dim(), 1);
  if (scale.numel() == 1) return shape;
  if (scale.dim() > x.dim()) refuse_scale(op, x, scale, "Give it no more axes than the tensor has.");
  if (axis && scale.dim() == 1) {
    shape[*axis] = scale.size(0);
  } else {
    std::copy_backward(scale.sizes().begin(), scale.sizes().end(), shape.end());
  }
  return shape;
}

/// The size of the groups that a scale's last axis implies, or 0. A lone vector implies none: it more
/// likely belongs to another axis.
int64_t implied_group_size(const Tensor& x, const Tensor& scale) {
  if (scale.numel() <= 1 || (scale.dim() == 1 && x.dim() > 1)) return 0;
  return scale.size(-1) > 1 && x.size(-1) % scale.size(-1) == 0 ? x.size(-1) / scale.size(-1) : 0;
}

at::DimVector memory_order(const Tensor& x) {
  at::DimVector order(x.dim());
  std::iota(order.begin(), order.end(), 0);
  if (x.is_contiguous()) return order;
  // Axes of size 1 may have any stride. They go first, so that they never displace the innermost.
  const auto stride = [&](int64_t axis) { return x.size(axis) == 1 ? INT64_MAX : x.stride(axis); };
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return stride(a) > stride(b); });
  return order;
}

}  // namespace

Slicing::Slicing(at::DimVector scale_shape, int64_t group_size)
    : shape(std::move(scale_shape)), group_size(group_size > 1 && shape.back() > 1 ? group_size : 0) {}

int64_t checked_axis(std::string_view op, const Tensor& x, int64_t axis) {
  if (axis < -x.dim() || axis >= x.dim()) {
    fail("{}: a tensor with {} axes has no axis {}. Name one that it has.", op, x.dim(), axis);
  }
  return axis < 0 ? axis + x.dim() : axis;
}

Slicing slicing_by_scale(std::string_view op, const Tensor& x, const Tensor& scale,
                         std::optional<int64_t> axis, int64_t group_size) {
  if (group_size < 0) fail("{}: group_size cannot be {}. Use 0 for no groups.", op, group_size);
  if (axis) axis = checked_axis(op, x, *axis);
  const int64_t last = group_size > 0 ? checked_axis(op, x, -1) : x.dim() - 1;
  if (group_size > 0 && axis.value_or(last) != last) {
    fail("{}: groups run along the last axis, not axis {}. Transpose the tensor.", op, *axis);
  }
  at::DimVector shape = aligned_shape(op, x, scale, axis);
  if (group_size > 0) {
    const int64_t groups = x.size(last) == 0 ? 0 : (x.size(last) - 1) / group_size + 1;
    if (shape[last] != groups) {
      refuse_scale(op, x, scale,
                   fmt::format("Groups of {} need {} scales on the last axis.", group_size, groups));
    }
  } else if (!axis) {
    group_size = implied_group_size(x, scale);
  }
  for (int64_t i = 0; i < (group_size > 0 ? last : x.dim()); ++i) {
    if (shape[i] == 1 || shape[i] == x.size(i)) continue;
    if (scale.dim() > 1) refuse_scale(op, x, scale, "Make it broadcast, or pass `group_size` for groups.");
    if (axis) refuse_scale(op, x, scale, fmt::format("Axis {} needs {} scales.", i, x.size(i)));
    refuse_scale(op, x, scale, "Pass `axis` to say which axis it runs along, or `group_size` for groups.");
  }
  return {std::move(shape), group_size};
}

Tensor dense(const Tensor& x) { return x.is_non_overlapping_and_dense() ? x : x.clone(); }

Walk walk_of(const Tensor& x, const Slicing& slicing, bool by_rows) {
  const bool grouped = slicing.group_size > 0;
  const bool reorder = (grouped || by_rows) && x.stride(-1) != 1;
  Walk walk{reorder ? x.contiguous() : dense(x), {}, slicing.shape, {}};
  walk.order = memory_order(walk.x);

  // The axes from the first to the last that the scale varies along become the layout's scale rows.
  const auto varies = [&](int64_t axis) { return slicing.shape[axis] > 1; };
  const auto* first = std::find_if(walk.order.begin(), walk.order.end(), varies);
  const auto* end = std::find_if(walk.order.rbegin(), walk.order.rend(), varies).base() - (grouped ? 1 : 0);
  kernels::Layout& layout = walk.layout;
  for (const auto* axis = first; axis < end; ++axis) {
    walk.slices[*axis] = x.size(*axis);
    layout.scale_rows *= x.size(*axis);
  }
  for (const auto* axis = end; axis < walk.order.end(); ++axis) layout.columns *= x.size(*axis);
  layout.rows = x.numel() / layout.columns;
  layout.group = grouped ? slicing.group_size : layout.columns;
  return walk;
}

Tensor in_walk_order(const Tensor& values, const Slicing& slicing, const Walk& walk) {
  if (values.numel() == walk.layout.slices() && (values.numel() == 1 || walk.x.is_contiguous())) {
    return values.contiguous();
  }
  return values.reshape(slicing.shape).expand(walk.slices).permute(walk.order).contiguous();
}

}  // namespace wrapq::ops
