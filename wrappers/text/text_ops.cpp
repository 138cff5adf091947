#include "wrappers/text/text_ops.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include "wrapq/wrappers/text/rope.h"

namespace wrapq {
namespace {

Tensor rope_kernel(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const int64_t half = x.size(-1) / 2;
  const Tensor sines = sin.unsqueeze(1);
  Tensor turned = x * cos.unsqueeze(1);
  turned.narrow(-1, 0, half).addcmul_(x.narrow(-1, half, half), sines.narrow(-1, 0, half), -1);
  turned.narrow(-1, half, half).addcmul_(x.narrow(-1, 0, half), sines.narrow(-1, half, half));
  return turned;
}

Tensor causal_mask_kernel(const Tensor& queries, const Tensor& keys, int64_t window) {
  const int64_t past = keys.size(1) - queries.size(1);
  const Tensor visible = queries.new_ones({queries.size(1), keys.size(1)}, at::kBool).tril_(past);
  return window > 0 ? visible.triu_(past - window + 1) : visible;
}

template <class Signature>
auto text_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(wrapq, library) {
  library.def("rope(Tensor x, Tensor cos, Tensor sin) -> Tensor", rope_kernel);
  library.def("causal_mask(Tensor queries, Tensor keys, int window) -> Tensor", causal_mask_kernel);
}

Tensor apply_rope(const Tensor& x, const RopeTables& tables) {
  static const auto op = text_op<decltype(rope_kernel)>("wrapq::rope");
  return op.call(x, tables.cos, tables.sin);
}

Tensor causal_visibility(const Tensor& queries, const Tensor& keys, int64_t window) {
  static const auto op = text_op<decltype(causal_mask_kernel)>("wrapq::causal_mask");
  return op.call(queries, keys, window);
}

Tensor additive_mask(const Tensor& visible, const Tensor& like, const Tensor& fill) {
  const double far_below = like.scalar_type() == at::kHalf ? -32000 : -3e38;
  const Tensor zero = at::scalar_tensor(0, like.options());
  return at::where(visible, zero, fill.defined() ? fill.to(like.options()) : zero + far_below);
}

}  // namespace wrapq
