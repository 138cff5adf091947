// fake_quantize, quantize and dequantize.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_like.h>
#include <fmt/ranges.h>
#include <sys/mman.h>

#include <memory>

#include "core/devices.h"
#include "core/ops/backend.h"
#include "core/ops/launch.h"
#include "core/ops/slicing.h"
#include "kernels/cpu/kernels.h"
#include "wrapq/core/error.h"

namespace wrapq::ops {
namespace {

using kernels::Operation;

/// What can be checked of a call without its data or sizes.
struct RoundingCall {
  std::string_view op;
  Operation operation;
  Format format;
  at::ScalarType result_type;
};

Format format_for_op(std::string_view op, std::string_view name) {
  try {
    return Format::named(name);
  } catch (const std::invalid_argument& error) {
    fail("{}: {}", op, error.what());
  }
}

at::ScalarType code_type_of(const Format& format) {
  if (format.kind == Format::Kind::e4m3) return at::kFloat8_e4m3fn;
  if (format.kind == Format::Kind::e5m2) return at::kFloat8_e5m2;
  if (!format.is_integer()) return at::kByte;
  if (format.bits > 8) return format.is_signed ? at::kShort : at::kUInt16;
  return format.is_signed ? at::kChar : at::kByte;
}

RoundingCall fake_quantize_call(const Tensor& x, std::string_view format) {
  constexpr std::string_view kOp = "fake_quantize";
  check_float_type(kOp, "x", x.scalar_type());
  return {kOp, Operation::fake_quantize, format_for_op(kOp, format), x.scalar_type()};
}

RoundingCall quantize_call(const Tensor& x, std::string_view name) {
  constexpr std::string_view kOp = "quantize_tensor";
  check_float_type(kOp, "x", x.scalar_type());
  const Format format = format_for_op(kOp, name);
  return {kOp, Operation::quantize, format, code_type_of(format)};
}

RoundingCall dequantize_call(const Tensor& codes, std::string_view name,
                             std::optional<at::ScalarType> dtype) {
  constexpr std::string_view kOp = "dequantize_tensor";
  check_float_type(kOp, "dtype", dtype.value_or(at::kFloat));
  const Format format = format_for_op(kOp, name);
  if (codes.scalar_type() != code_type_of(format)) {
    fail("{}: the codes of {} are {}, not {}. Pass them as quantize_tensor gives them.", kOp, name,
         type_name(code_type_of(format)), type_name(codes.scalar_type()));
  }
  return {kOp, Operation::dequantize, format, dtype.value_or(at::kFloat)};
}

// Values are checked on the CPU only: elsewhere that would wait for the device.
Tensor checked_scale(const RoundingCall& call, const Tensor& scale) {
  if (!scale.is_floating_point()) {
    fail("{}: scales must be floats, not {}. Use float32.", call.op, type_name(scale.scalar_type()));
  }
  Tensor values = (scale.scalar_type() == at::kFloat ? scale : scale.to(at::kFloat)).contiguous();
  if (!values.is_cpu()) return values;
  const auto* data = values.const_data_ptr<float>();
  if (kernels::cpu::scales_are_usable(data, values.numel())) return values;
  int64_t index = 0;
  while (kernels::cpu::scales_are_usable(data + index, 1)) ++index;
  fail(
      "{}: scales must be finite and not zero, but scale {} is {}. Look for NaN, infinity or an empty range "
      "in "
      "the data that it came from.",
      call.op, index, data[index]);
}

Tensor checked_zero_point(const RoundingCall& call, const Tensor& zero_point, const Tensor& scale) {
  if (!at::isIntegralType(zero_point.scalar_type(), /*includeBool=*/false)) {
    fail("{}: zero points must be integers, not {}. Use int32.", call.op,
         type_name(zero_point.scalar_type()));
  }
  if (zero_point.numel() != 1 && zero_point.sizes() != scale.sizes()) {
    fail("{}: the zero point has shape [{}], but the scale [{}]. Give both one shape.", call.op,
         fmt::join(zero_point.sizes(), ", "), fmt::join(scale.sizes(), ", "));
  }
  Tensor values = zero_point;
  // Clamped first, so that a huge value cannot wrap into the range.
  if (values.element_size() >= 4 && values.scalar_type() != at::kInt) {
    values = values.to(at::kDouble).clamp(INT32_MIN, INT32_MAX);
  }
  if (values.scalar_type() != at::kInt) values = values.to(at::kInt);
  if (values.numel() != scale.numel()) values = values.reshape({}).expand(scale.sizes());
  values = values.contiguous();
  if (!values.is_cpu()) return values;

  const auto lowest = static_cast<int32_t>(call.format.is_integer() ? call.format.lowest() : 0);
  const auto highest = static_cast<int32_t>(call.format.is_integer() ? call.format.highest() : 0);
  const auto* data = values.const_data_ptr<int32_t>();
  if (kernels::cpu::all_within(data, values.numel(), lowest, highest)) return values;
  int64_t index = 0;
  while (kernels::cpu::all_within(data + index, 1, lowest, highest)) ++index;
  fail("{}: the zero points of {} lie from {} to {}, but zero point {} is {}. Use a format that holds it.",
       call.op, call.format.name(), lowest, highest, index, data[index]);
}

Tensor rounding_result(const RoundingCall& call, const Tensor& x) {
  return at::empty_like(x, x.options().dtype(call.result_type));
}

/// A tensor this large is always fresh from the system, and small pages take longer to fault in than to fill.
void ask_for_huge_pages([[maybe_unused]] const Tensor& fresh) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kLeastBytes = 32 << 20;
  constexpr size_t kHugePageBytes = 2 << 20;
  size_t bytes = fresh.nbytes();
  if (!fresh.is_cpu() || bytes < kLeastBytes) return;
  void* start = fresh.mutable_data_ptr();
  std::align(kHugePageBytes, 0, start, bytes);
  ::madvise(start, bytes / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
#endif
}

Tensor run_rounding(const RoundingCall& call, const Tensor& x, const Tensor& scale,
                    const OptionalTensor& zero_point, std::optional<int64_t> axis, int64_t group_size) {
  const at::AutoDispatchBelowADInplaceOrView no_gradients;
  const Slicing slicing = slicing_by_scale(call.op, x, scale, axis, group_size);
  Tensor scales = checked_scale(call, scale);
  Tensor zeros =
      zero_point && zero_point->defined() ? checked_zero_point(call, *zero_point, scale) : Tensor();
  if (x.numel() == 0) return rounding_result(call, x);

  const Walk walk = walk_of(x, slicing);
  // A lone scale reaches a GPU as an argument of the kernel, which spares two copies.
  const bool stays_on_host = scales.is_cpu() && scales.numel() == 1 && (!zeros.defined() || zeros.is_cpu());
  if (!stays_on_host) {
    scales = in_walk_order(moved_to(scales, x.device()), slicing, walk);
    if (zeros.defined()) zeros = in_walk_order(moved_to(zeros, x.device()), slicing, walk);
  }
  Tensor result = rounding_result(call, walk.x);
  ask_for_huge_pages(result);
  launch_rounding({call.operation,
                   call.format,
                   walk.layout,
                   source_of(walk.x),
                   {result.mutable_data_ptr(), kernel_type(result)},
                   scales.const_data_ptr<float>(),
                   zeros.defined() ? zeros.const_data_ptr<int32_t>() : nullptr,
                   stays_on_host},
                  x.device());
  // The result has the strides that the shape function promises, also where groups forced another order.
  return slicing.group_size > 0 && x.stride(-1) != 1 ? rounding_result(call, x).copy_(result) : result;
}

}  // namespace

Tensor compute_fake_quantize(const Tensor& x, std::string_view format, const Tensor& scale,
                             const OptionalTensor& zero_point, std::optional<int64_t> axis,
                             int64_t group_size) {
  return run_rounding(fake_quantize_call(x, format), x, scale, zero_point, axis, group_size);
}

Tensor compute_quantize(const Tensor& x, std::string_view format, const Tensor& scale,
                        const OptionalTensor& zero_point, std::optional<int64_t> axis, int64_t group_size) {
  return run_rounding(quantize_call(x, format), x, scale, zero_point, axis, group_size);
}

Tensor compute_dequantize(const Tensor& codes, std::string_view format, const Tensor& scale,
                          const OptionalTensor& zero_point, std::optional<int64_t> axis, int64_t group_size,
                          std::optional<at::ScalarType> dtype) {
  return run_rounding(dequantize_call(codes, format, dtype), codes, scale, zero_point, axis, group_size);
}

Tensor infer_fake_quantize(const Tensor& x, std::string_view format, const Tensor&, const OptionalTensor&,
                           std::optional<int64_t>, int64_t) {
  return rounding_result(fake_quantize_call(x, format), x);
}

Tensor infer_quantize(const Tensor& x, std::string_view format, const Tensor&, const OptionalTensor&,
                      std::optional<int64_t>, int64_t) {
  return rounding_result(quantize_call(x, format), x);
}

Tensor infer_dequantize(const Tensor& codes, std::string_view format, const Tensor&, const OptionalTensor&,
                        std::optional<int64_t>, int64_t, std::optional<at::ScalarType> dtype) {
  return rounding_result(dequantize_call(codes, format, dtype), codes);
}

}  // namespace wrapq::ops
