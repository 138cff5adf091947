// What the dispatcher calls. library.cpp has the schemas.
#pragma once

#include <tuple>

#include "wrapq/core/ops.h"

namespace wrapq::ops {

using OptionalTensor = std::optional<Tensor>;
using TensorPair = std::tuple<Tensor, Tensor>;

using RoundingOp = Tensor(const Tensor& x, std::string_view format, const Tensor& scale,
                          const OptionalTensor& zero_point, std::optional<int64_t> axis, int64_t group_size);
using DequantizeOp = Tensor(const Tensor& codes, std::string_view format, const Tensor& scale,
                            const OptionalTensor& zero_point, std::optional<int64_t> axis, int64_t group_size,
                            std::optional<at::ScalarType> dtype);
using BackwardOp = TensorPair(const Tensor& grad, const Tensor& x, std::string_view format,
                              const Tensor& scale, const OptionalTensor& zero_point,
                              std::optional<int64_t> axis, int64_t group_size, bool for_scale);
using MinMaxOp = TensorPair(const Tensor& x, std::string_view granularity, int64_t axis, int64_t group_size);
using HistogramOp = void(const Tensor& x, const Tensor& counts);
using PackOp = Tensor(const Tensor& codes, int64_t bits);
using UnpackOp = Tensor(const Tensor& packed, int64_t bits, bool is_signed, at::IntArrayRef shape);

// For CPU and CUDA tensors.
RoundingOp compute_fake_quantize;
RoundingOp compute_quantize;
DequantizeOp compute_dequantize;
BackwardOp compute_backward;
MinMaxOp compute_min_max;
HistogramOp compute_histogram;
PackOp compute_pack;
UnpackOp compute_unpack;

// For tensors without data, whose sizes may be symbols.
RoundingOp infer_fake_quantize;
RoundingOp infer_quantize;
DequantizeOp infer_dequantize;
BackwardOp infer_backward;
MinMaxOp infer_min_max;
HistogramOp infer_histogram;
PackOp infer_pack;
UnpackOp infer_unpack;

/// Whether `histogram_and_range` takes `x`: floats on a GPU, which need nothing of the dispatcher.
bool counts_with_range(const Tensor& x);
/// `histogram` and `min_max` in one pass. `x` is not empty.
Range histogram_and_range(const Tensor& x, const Tensor& counts);

/// Records the gradient, if one is wanted.
RoundingOp differentiable_fake_quantize;

/// The gradients for `x` and, if `for_scale`, for the scale (else that one is empty). Calls the dispatcher.
BackwardOp fake_quantize_backward;

}  // namespace wrapq::ops
