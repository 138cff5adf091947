#pragma once

#include <cstdint>
#include <vector>

#include "wrapq/core/ops.h"

namespace wrapq {

/// One change to the last axis of a tensor.
struct ChannelOp {
  enum class Kind : std::uint8_t {
    divide,    ///< by `values`, one a channel
    subtract,  ///< `values`, one a channel
    mix,       ///< times the orthogonal matrix `values`, on each set of channels that lie `stride` apart
    replace,   ///< with `values`, for a gain that has moved into the weights
  };

  Kind kind = Kind::divide;
  Tensor values;
  int64_t stride = 1;
};

/// What steps have done to a tensor. Keeping this, and not its result, leaves a model's parameters alone.
using Transform = std::vector<ChannelOp>;

WRAPQ_API Tensor apply_transform(const Transform& transform, const Tensor& x);

/// The [out, in, ...] weight whose output is that of `weight`, transformed. Subtractions are the bias's part.
WRAPQ_API Tensor transform_rows(const Transform& transform, const Tensor& weight);

/// The [out, in] weight that gives on the transformed input what `weight` gave on the plain one, but for a
/// bias where something was subtracted. A convolution's, of any number of groups, takes only divisions.
WRAPQ_API Tensor absorb_transform(const Transform& transform, const Tensor& weight);

/// The transform that undoes one made of divisions and mixes.
WRAPQ_API Transform inverse_transform(const Transform& transform);

}  // namespace wrapq
