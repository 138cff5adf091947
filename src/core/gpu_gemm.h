// A Linear on the codes of its input and weight, through LibTorch's int8 and FP8 products on a GPU.
#pragma once

#include "wrapq/core/spec.h"

namespace wrapq {

/// Whether `weight` is on a GPU that multiplies codes of `type`, int8 or E4M3, in its shape.
bool has_gpu_gemm(const Tensor& weight, at::ScalarType type);

/// A symmetric weight on the GPU.
struct GpuWeight {
  Tensor codes;  ///< [out, in]
  Tensor scale;  ///< one, or one an output
  Tensor sums;   ///< int32 [out], of each output's codes. Undefined for FP8.
};

/// The product of `codes`, [rows, in] with one scale, and `weight`. `bias` is float32, or undefined.
Tensor gpu_linear(const Tensor& codes, const Scaling& input, const GpuWeight& weight, const Tensor& bias,
                  at::ScalarType dtype);

}  // namespace wrapq
