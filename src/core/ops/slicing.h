// From a tensor's shape and strides to the kernels' `Layout`.
#pragma once

#include <ATen/core/DimVector.h>

#include "kernels/layout.h"
#include "wrapq/core/ops.h"

namespace wrapq::ops {

/// Which elements of a tensor share a scale.
struct Slicing {
  /// The scales' shape at the tensor's rank, with 1 on each axis that they are shared along.
  at::DimVector shape;
  /// Above 0 if the last axis is cut into groups, several and of several elements.
  int64_t group_size = 0;

  Slicing(at::DimVector scale_shape, int64_t group_size);
};

/// `axis` counted from the front. Throws if `x` has no such axis.
int64_t checked_axis(std::string_view op, const Tensor& x, int64_t axis);

/// How `scale` lines up with `x`. Throws if it does not.
Slicing slicing_by_scale(std::string_view op, const Tensor& x, const Tensor& scale,
                         std::optional<int64_t> axis, int64_t group_size);

/// A tensor that is not empty, as the kernels walk it: in the order of its memory.
struct Walk {
  /// Without gaps or overlaps. A copy only if it has to be.
  Tensor x;
  /// The axes, from the longest stride to the shortest.
  at::DimVector order;
  /// The slicing's shape, widened where a shared axis lies between two that are not.
  at::DimVector slices;
  kernels::Layout layout;
};

/// With `by_rows`, as with groups, the last axis stays innermost.
Walk walk_of(const Tensor& x, const Slicing& slicing, bool by_rows = false);

/// Scales or zero points, one for each of the walk's slices and in their order.
Tensor in_walk_order(const Tensor& values, const Slicing& slicing, const Walk& walk);

/// `x`, or a copy in the same order of axes if it has gaps or overlaps.
Tensor dense(const Tensor& x);

}  // namespace wrapq::ops
