#pragma once

#include "wrapq/core/spec.h"

namespace wrapq {

/// `at::linear` without gradients, on whichever of LibTorch's backends is quickest for the shape.
WRAPQ_API Tensor fast_linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

/// Whether LibTorch has a uint8 x int8 product here that is exact for any codes, or for bounded ones.
WRAPQ_API bool has_exact_integer_gemm(bool bounded_codes);

/// Lays out int8 [out, in] codes for `integer_linear`.
WRAPQ_API Tensor pack_for_integer_gemm(const Tensor& codes);

/// The float32 product of uint8 `codes`, which share one scale, and a packed symmetric weight.
WRAPQ_API Tensor integer_linear(const Tensor& codes, const Scaling& input, const Tensor& packed_weight,
                                const Tensor& weight_scale, const Tensor& bias);

}  // namespace wrapq
