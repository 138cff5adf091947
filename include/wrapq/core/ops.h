#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string_view>

#include "wrapq/kernels/api.h"

namespace wrapq {

using Tensor = at::Tensor;

/// Which elements share a scale: all, those at one index of an axis, a row of the last axis, or a run in it.
enum class Granularity : std::uint8_t { tensor, channel, token, group };

/// Float32 bounds, shaped to broadcast against the tensor: 0-d for a whole tensor, and for groups with one
/// entry a group on the last axis.
struct Range {
  Tensor low;
  Tensor high;
};

/// Rounds `x` to `format` and back, in ONNX's arithmetic, with a straight-through gradient.
///
/// `scale` and `zero_point` have one shape. It broadcasts against `x`, or is 1-D along `axis` if that is
/// given, or has one entry for every `group_size` elements of the last axis; the last group may be short.
WRAPQ_API Tensor fake_quantize(const Tensor& x, std::string_view format, const Tensor& scale,
                               const std::optional<Tensor>& zero_point = {}, std::optional<int64_t> axis = {},
                               int64_t group_size = 0);

/// The codes of `x`, one an element: int8, uint8, int16 or uint16 for integers, torch's own types for FP8,
/// and uint8 for FP4 and NF4.
WRAPQ_API Tensor quantize_tensor(const Tensor& x, std::string_view format, const Tensor& scale,
                                 const std::optional<Tensor>& zero_point = {},
                                 std::optional<int64_t> axis = {}, int64_t group_size = 0);

/// The values that `codes` stand for.
WRAPQ_API Tensor dequantize_tensor(const Tensor& codes, std::string_view format, const Tensor& scale,
                                   const std::optional<Tensor>& zero_point = {},
                                   std::optional<int64_t> axis = {}, int64_t group_size = 0,
                                   at::ScalarType dtype = at::kFloat);

/// The extremes of each slice. Mask values (-inf and the type's lowest) are left out, so a slice may be
/// empty: its bounds are then +inf and -inf. A NaN makes both bounds of its slice NaN.
WRAPQ_API Range min_max(const Tensor& x, Granularity granularity = Granularity::tensor, int64_t axis = 0,
                        int64_t group_size = 0);

inline constexpr int64_t kHistogramBins = 1 << 16;

/// Adds every element of `x` to `counts`, int64 [kHistogramBins], at the top 16 bits of its float32 pattern.
WRAPQ_API void histogram(const Tensor& x, const Tensor& counts);

/// Packs 8-bit codes that need `bits` (2 or 4) into 1-D uint8 as ONNX does: row-major, lowest bits first.
WRAPQ_API Tensor pack_codes(const Tensor& codes, int64_t bits);

/// Undoes `pack_codes`, giving int8 if `is_signed` and else uint8.
WRAPQ_API Tensor unpack_codes(const Tensor& packed, int64_t bits, bool is_signed, at::IntArrayRef shape);

}  // namespace wrapq
