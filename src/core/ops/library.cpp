// Declares torch.ops.wrapq, and routes the C++ functions through the dispatcher, where autograd, tracers and
// profilers see them.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "core/ops/backend.h"
#include "kernels/cpu/isa.h"
#include "wrapq/core/spec.h"

namespace wrapq {
namespace {

template <class Signature>
c10::TypedOperatorHandle<Signature> find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

std::string active_cpu_isa() { return std::string(name_of(kernels::cpu::active_isa())); }

void register_computations(torch::Library& library) {
  library.impl("fake_quantize", ops::compute_fake_quantize);
  library.impl("fake_quantize_backward", ops::compute_backward);
  library.impl("quantize", ops::compute_quantize);
  library.impl("dequantize", ops::compute_dequantize);
  library.impl("min_max", ops::compute_min_max);
  library.impl("histogram", ops::compute_histogram);
  library.impl("pack", ops::compute_pack);
  library.impl("unpack", ops::compute_unpack);
}

}  // namespace

TORCH_LIBRARY(wrapq, library) {
  const std::string scaling =
      "str format, Tensor scale, Tensor? zero_point=None, int? axis=None, int group_size=0";
  for (const std::string& schema : std::initializer_list<std::string>{
           "fake_quantize(Tensor x, " + scaling + ") -> Tensor",
           "fake_quantize_backward(Tensor grad, Tensor x, " + scaling +
               ", bool for_scale=True) -> (Tensor, Tensor)",
           "quantize(Tensor x, " + scaling + ") -> Tensor",
           "dequantize(Tensor codes, " + scaling + ", ScalarType? dtype=None) -> Tensor",
           "min_max(Tensor x, str granularity='tensor', int axis=0, int group_size=0) -> (Tensor, Tensor)",
           "histogram(Tensor x, Tensor(a!) counts) -> ()",
           "pack(Tensor codes, int bits) -> Tensor",
           "unpack(Tensor packed, int bits, bool is_signed, int[] shape) -> Tensor",
       }) {
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  }
  library.def("cpu_isa() -> str", active_cpu_isa);
}

TORCH_LIBRARY_IMPL(wrapq, CPU, library) { register_computations(library); }

TORCH_LIBRARY_IMPL(wrapq, CUDA, library) { register_computations(library); }

TORCH_LIBRARY_IMPL(wrapq, Meta, library) {
  library.impl("fake_quantize", ops::infer_fake_quantize);
  library.impl("fake_quantize_backward", ops::infer_backward);
  library.impl("quantize", ops::infer_quantize);
  library.impl("dequantize", ops::infer_dequantize);
  library.impl("min_max", ops::infer_min_max);
  library.impl("histogram", ops::infer_histogram);
  library.impl("pack", ops::infer_pack);
  library.impl("unpack", ops::infer_unpack);
}

TORCH_LIBRARY_IMPL(wrapq, Autograd, library) {
  library.impl("fake_quantize", ops::differentiable_fake_quantize);
  // The results of these are constants to autograd.
  for (const char* name : {"quantize", "dequantize", "min_max", "histogram", "pack", "unpack"}) {
    library.impl(name, torch::CppFunction::makeFallthrough());
  }
}

Tensor fake_quantize(const Tensor& x, std::string_view format, const Tensor& scale,
                     const std::optional<Tensor>& zero_point, std::optional<int64_t> axis,
                     int64_t group_size) {
  static const auto op = find_op<ops::RoundingOp>("wrapq::fake_quantize");
  return op.call(x, format, scale, zero_point, axis, group_size);
}

ops::TensorPair ops::fake_quantize_backward(const Tensor& grad, const Tensor& x, std::string_view format,
                                            const Tensor& scale, const OptionalTensor& zero_point,
                                            std::optional<int64_t> axis, int64_t group_size, bool for_scale) {
  static const auto op = find_op<BackwardOp>("wrapq::fake_quantize_backward");
  return op.call(grad, x, format, scale, zero_point, axis, group_size, for_scale);
}

Tensor quantize_tensor(const Tensor& x, std::string_view format, const Tensor& scale,
                       const std::optional<Tensor>& zero_point, std::optional<int64_t> axis,
                       int64_t group_size) {
  static const auto op = find_op<ops::RoundingOp>("wrapq::quantize");
  return op.call(x, format, scale, zero_point, axis, group_size);
}

Tensor dequantize_tensor(const Tensor& codes, std::string_view format, const Tensor& scale,
                         const std::optional<Tensor>& zero_point, std::optional<int64_t> axis,
                         int64_t group_size, at::ScalarType dtype) {
  static const auto op = find_op<ops::DequantizeOp>("wrapq::dequantize");
  return op.call(codes, format, scale, zero_point, axis, group_size, dtype);
}

Range min_max(const Tensor& x, Granularity granularity, int64_t axis, int64_t group_size) {
  static const auto op = find_op<ops::MinMaxOp>("wrapq::min_max");
  auto [low, high] = op.call(x, granularity_name(granularity), axis, group_size);
  return {std::move(low), std::move(high)};
}

void histogram(const Tensor& x, const Tensor& counts) {
  static const auto op = find_op<ops::HistogramOp>("wrapq::histogram");
  op.call(x, counts);
}

Tensor pack_codes(const Tensor& codes, int64_t bits) {
  static const auto op = find_op<ops::PackOp>("wrapq::pack");
  return op.call(codes, bits);
}

Tensor unpack_codes(const Tensor& packed, int64_t bits, bool is_signed, at::IntArrayRef shape) {
  static const auto op = find_op<ops::UnpackOp>("wrapq::unpack");
  return op.call(packed, bits, is_signed, shape);
}

}  // namespace wrapq
