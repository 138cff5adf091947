#include "wrapq/core/transform.h"

#include <ATen/TensorOperators.h>

#include "core/devices.h"
#include "wrapq/core/error.h"
#include "wrapq/core/gemm.h"
#include "wrapq/core/site.h"

namespace wrapq {
namespace {

Tensor mix_channels(const Tensor& x, const Tensor& matrix, int64_t stride) {
  const int64_t size = matrix.size(0);
  if (stride > 1) return matrix.t().matmul(x.unflatten(-1, {size, stride})).flatten(-2);
  const Tensor blocks = x.unflatten(-1, {x.size(-1) / size, size});
  return (Tap::current() != nullptr ? blocks.matmul(matrix) : fast_linear(blocks, matrix.t().contiguous()))
      .flatten(-2);
}

Tensor times_inputs(const Tensor& weight, const Tensor& factor) {
  if (weight.dim() == 2) return weight * factor;
  const int64_t groups = factor.numel() / weight.size(1);
  return (weight.flatten(2).unflatten(0, {groups, -1}) * factor.view({groups, 1, -1, 1}))
      .reshape(weight.sizes());
}

}  // namespace

Tensor apply_transform(const Transform& transform, const Tensor& x) {
  Tensor y = x;
  for (const ChannelOp& op : transform) {
    const Tensor values = moved_to(op.values, x.device(), x.scalar_type());
    switch (op.kind) {
      case ChannelOp::Kind::divide:
        y = y / values;
        break;
      case ChannelOp::Kind::subtract:
        y = y - values;
        break;
      case ChannelOp::Kind::mix:
        y = mix_channels(y, values, op.stride);
        break;
      case ChannelOp::Kind::replace:
        y = values;
        break;
    }
  }
  return y;
}

Tensor transform_rows(const Transform& transform, const Tensor& weight) {
  Tensor result = weight;
  for (const ChannelOp& op : transform) {
    if (op.kind == ChannelOp::Kind::subtract) continue;
    const Tensor values = moved_to(op.values, weight.device());
    result = op.kind == ChannelOp::Kind::mix
                 ? values.t()
                       .matmul(result.reshape({-1, values.size(0), op.stride * weight.size(1)}))
                       .view(weight.sizes())
                 : (result.flatten(1) / values.unsqueeze(1)).reshape(weight.sizes());
  }
  return result;
}

Tensor absorb_transform(const Transform& transform, const Tensor& weight) {
  Tensor result = weight;
  for (const ChannelOp& op : transform) {
    if (op.kind == ChannelOp::Kind::divide)
      result = times_inputs(result, moved_to(op.values, weight.device()));
    if (op.kind == ChannelOp::Kind::mix) result = apply_transform({op}, result);
  }
  return result;
}

Transform inverse_transform(const Transform& transform) {
  Transform inverse(transform.rbegin(), transform.rend());
  for (ChannelOp& op : inverse) {
    if (op.kind != ChannelOp::Kind::divide && op.kind != ChannelOp::Kind::mix)
      fail("this transform has no inverse.");
    op.values = op.kind == ChannelOp::Kind::mix ? op.values.t() : op.values.reciprocal();
  }
  return inverse;
}

}  // namespace wrapq
