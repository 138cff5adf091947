#include "wrapq/core/spec.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include <limits>

#include "core/block_specs.h"
#include "core/names.h"
#include "wrapq/core/observer.h"

namespace wrapq {
namespace {

constexpr std::array<std::string_view, 4> kGranularityNames{"tensor", "channel", "token", "group"};

/// Given a number or a host's scalar, a GPU would multiply by its reciprocal, and miss the last bit.
Tensor divided(const Tensor& x, float divisor) { return x / at::scalar_tensor(divisor, x.options()); }

/// Upwards, so that the range stays covered even where float16 has few bits.
Tensor next_half(const Tensor& scale) {
  const Tensor nearest = scale.clamp_max(0x1p15).to(at::kHalf);
  const Tensor above = (nearest.view(at::kShort) + 1).view(at::kHalf);
  return at::where(nearest.to(at::kFloat) < scale.clamp_max(0x1p15), above, nearest).to(at::kFloat);
}

/// Exactly, where a logarithm would round a number just above a power down to it.
Tensor next_power_of_two(const Tensor& scale) {
  const Tensor mantissa = std::get<0>(scale.frexp());
  return at::where(mantissa == 0.5, scale, scale / mantissa).clamp_max(0x1p127);
}

Scaling fp8_group_scaling(const Range& range, const Spec& spec, const Tensor& tensor_scale) {
  const Tensor whole =
      tensor_scale.defined() ? tensor_scale.to(range.high.device()) : tensor_scale_for(range, spec);
  const Tensor exact =
      divided(range.high.maximum(-range.low).to(at::kFloat), Format::named(spec.format).highest()) / whole;
  const Tensor scale = nearest_fp8_scales(exact) * whole;
  return {scale, at::full_like(scale, 0, at::kInt)};
}

Tensor usable_scale(const Tensor& exact, const Spec& spec) {
  using Limits = std::numeric_limits<float>;
  Tensor scale = exact.masked_fill(exact == 0, 1).clamp(Limits::min(), Limits::max());
  if (spec.power_of_two) scale = next_power_of_two(scale);
  if (spec.float16_scale) return next_half(scale);
  if (spec.power_of_two) return scale;
  return spec.granularity == Granularity::group && !spec.dynamic ? storable_group_scale(scale) : scale;
}

}  // namespace

std::string granularity_name(Granularity granularity) {
  return std::string(kGranularityNames.at(static_cast<size_t>(granularity)));
}

Granularity granularity_named(std::string_view name) {
  return enum_named<Granularity>("granularity", kGranularityNames, name);
}

void Spec::validate() const {
  Format parsed;
  try {
    parsed = Format::named(format);
  } catch (const std::invalid_argument& error) {
    fail("{}", error.what());
  }
  if (!parsed.is_integer() && !is_symmetric()) fail("{} has no zero point, so it must be symmetric.", format);
  if (group_size < 0) fail("a group size cannot be negative, and this is {}.", group_size);
  if (group_size > 0 && granularity.value_or(Granularity::group) != Granularity::group) {
    fail("a group size of {} needs the granularity 'group', not '{}'.", group_size,
         granularity_name(*granularity));
  }
  if (axis && granularity.value_or(Granularity::channel) != Granularity::channel) {
    fail("an axis needs the granularity 'channel', not '{}'.", granularity_name(*granularity));
  }
  const bool has_groups = group_size > 0 || granularity == Granularity::group;
  if (searched &&
      (!has_groups || !parsed.is_signed || !is_symmetric() || dynamic || power_of_two || float16_scale))
    fail("only the plain scales of a weight in signed, symmetric groups can be searched, and this is {}.",
         describe());
  if (fp8_scale && (!has_groups || !parsed.is_signed || !is_symmetric() || searched || float16_scale))
    fail("only signed, symmetric groups can have FP8 scales, and this is {}.", describe());
  make_observer(*this);
}

bool Spec::is_symmetric() const { return symmetric.value_or(!format.starts_with("uint")); }

std::string Spec::describe() const {
  std::string text = format;
  if (group_size > 0) {
    text += fmt::format(" in groups of {}", group_size);
  } else if (granularity) {
    text += " per " + granularity_name(*granularity);
  }
  if (!is_symmetric()) text += ", asymmetric";
  if (power_of_two) text += ", power-of-two scales";
  if (float16_scale) text += ", float16 scales";
  if (fp8_scale) text += ", FP8 scales";
  if (searched) text += ", searched scales";
  if (dynamic) return text + ", dynamic";
  return observer == "minmax" ? text : text + ", " + observer;
}

Range slice_range(const Tensor& x, const Spec& spec) {
  const Granularity unset = spec.group_size > 0 ? Granularity::group : Granularity::tensor;
  return min_max(x, spec.granularity.value_or(unset), spec.axis.value_or(0), spec.group_size);
}

Tensor storable_group_scale(const Tensor& scale) {
  constexpr double kSmallestPrecise = 0x1p-18;  // float16 still has six bits here
  const Tensor half = scale.to(at::kHalf).to(at::kFloat);
  return at::where(half.isfinite().logical_and(half.abs() >= kSmallestPrecise), half, scale);
}

Tensor nearest_fp8_scales(const Tensor& scales) {
  constexpr double kSmallestNormal = 0x1p-6;
  const Tensor sizes = scales.abs().clamp(kSmallestNormal, Format::named("fp8_e4m3").highest());
  const Tensor rounded = sizes.to(at::kFloat8_e4m3fn).to(at::kFloat);
  return at::where(scales < 0, -rounded, rounded);
}

Tensor power_for_fp8(const Tensor& scales) {
  return next_power_of_two(divided(scales.abs().max(), Format::named("fp8_e4m3").highest()));
}

Tensor tensor_scale_for(const Range& range, const Spec& spec) {
  // The smallest scale of a group must still be a normal float.
  constexpr double kLeast = 0x1p-100;
  const Tensor peak = range.high.maximum(-range.low).to(at::kFloat).max();
  const Tensor scale =
      divided(peak, Format::named(spec.format).highest() * Format::named("fp8_e4m3").highest());
  const Tensor usable = scale.masked_fill(scale <= 0, 1).clamp_min(kLeast);
  // A power of two can be found again from the groups' scales, whichever of them steps have changed.
  return spec.power_of_two || Format::named(spec.format).is_integer() ? next_power_of_two(usable) : usable;
}

Scaling scaling_for(const Range& range, const Spec& spec) {
  if (spec.fp8_scale) return fp8_group_scaling(range, spec, {});
  const Format format = Format::named(spec.format);
  const Tensor low = range.low.to(at::kFloat).clamp_max(0);
  const Tensor high = range.high.to(at::kFloat).clamp_min(0);
  if (spec.is_symmetric()) {
    const int middle = format.is_integer() && !format.is_signed ? 1 << (format.bits - 1) : 0;
    const Tensor scale =
        usable_scale(divided(high.maximum(-low), format.highest() - static_cast<float>(middle)), spec);
    return {scale, at::full_like(scale, middle, at::kInt)};
  }
  const Tensor scale = usable_scale(divided(high - low, format.highest() - format.lowest()), spec);
  const Tensor zero_point =
      ((-low / scale).round() + format.lowest()).clamp(format.lowest(), format.highest());
  return {scale, zero_point.to(at::kInt)};
}

Tensor fake_quantize(const Tensor& x, const Spec& spec, const Scaling& scaling) {
  return fake_quantize(x, spec.format, scaling.scale, scaling.zero_point, {}, spec.group_size);
}

Tensor round_on_own_range(const Tensor& x, const Spec& spec, const Tensor& tensor_scale) {
  // NaN flows on, as in the float model, and does not stop a forward pass.
  const Range range = slice_range(x.detach(), spec);
  const Range finite{range.low.nan_to_num(), range.high.nan_to_num()};
  if (x.numel() == 0) return x;
  return fake_quantize(
      x, spec, spec.fp8_scale ? fp8_group_scaling(finite, spec, tensor_scale) : scaling_for(finite, spec));
}

}  // namespace wrapq
