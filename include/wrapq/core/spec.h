#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "wrapq/core/ops.h"
#include "wrapq/kernels/format.h"

namespace wrapq {

/// How one tensor is rounded. What is left unset is chosen for the tensor that the spec is placed on.
struct WRAPQ_API Spec {
  std::string format = "int8";
  /// Unset: groups if `group_size` is given, else per channel for weights and per tensor for activations.
  std::optional<Granularity> granularity;
  /// For channels. Unset: a weight's output channels, an activation's features.
  std::optional<int64_t> axis;
  /// For groups. 0: the largest of 64, 32 and 16 that divides the width.
  int64_t group_size = 0;
  /// Unset: asymmetric for unsigned integers, else symmetric.
  std::optional<bool> symmetric;
  /// Take the range from each tensor as it passes, and need no calibration.
  bool dynamic = false;
  bool power_of_two = false;
  std::string observer = "minmax";
  std::map<std::string, double> observer_options;
  /// The scale is a float16 number, and an ONNX file's Quantize and Dequantize work in that type.
  bool float16_scale = false;
  /// For a weight in signed, symmetric groups: each scale is the one with the least squared error.
  bool searched = false;
  /// For groups, as in NVFP4: each scale is an E4M3 number times one for the whole tensor. Under a dynamic
  /// spec that one is still calibrated, and only that one obeys `power_of_two`.
  bool fp8_scale = false;

  /// Throws if the fields contradict each other, or name an unknown format or observer.
  void validate() const;
  bool is_symmetric() const;
  /// Whether any of its scales is fixed by what the quantizer observes.
  bool is_calibrated() const { return !dynamic || fp8_scale; }
  std::string describe() const;
  bool operator==(const Spec&) const = default;
};

WRAPQ_API std::string granularity_name(Granularity granularity);
WRAPQ_API Granularity granularity_named(std::string_view name);

/// The extremes of each slice of `x` that shares a scale under `spec`.
WRAPQ_API Range slice_range(const Tensor& x, const Spec& spec);

/// Float32 scales, and int32 zero points of the same shape.
struct Scaling {
  Tensor scale;
  Tensor zero_point;
};

/// The scaling that covers `range` and zero.
WRAPQ_API Scaling scaling_for(const Range& range, const Spec& spec);

/// Group scales are many, so they are rounded to float16 wherever that can hold them.
WRAPQ_API Tensor storable_group_scale(const Tensor& scale);

/// Rounds `x` and back.
WRAPQ_API Tensor fake_quantize(const Tensor& x, const Spec& spec, const Scaling& scaling);

/// Rounds `x` and back, with scales that cover its own extremes. Under `fp8_scale`, `tensor_scale` may be
/// that of the whole tensor.
WRAPQ_API Tensor round_on_own_range(const Tensor& x, const Spec& spec, const Tensor& tensor_scale = {});

/// Under `fp8_scale`: the scale of a whole tensor with this range.
WRAPQ_API Tensor tensor_scale_for(const Range& range, const Spec& spec);

}  // namespace wrapq
