// Runs the kernels where a tensor lives: over LibTorch's threads, or on the current CUDA stream.
#pragma once

#include "kernels/jobs.h"
#include "wrapq/core/ops.h"

namespace wrapq::ops {

kernels::Type kernel_type(const Tensor& tensor);

inline kernels::Source source_of(const Tensor& tensor) {
  return {tensor.const_data_ptr(), kernel_type(tensor)};
}

/// As Python spells it.
inline std::string type_name(at::ScalarType type) { return std::string(c10::getDtypeNames(type).first); }

/// Throws unless `type` is float32, float16 or bfloat16. `what` names the argument.
void check_float_type(std::string_view op, std::string_view what, at::ScalarType type);

/// Whether there is a GPU, and this build has kernels for it.
bool can_use_gpu();

// All tensors are dense, on one device, and not empty.
void launch_rounding(const kernels::Rounding& job, at::Device device);
void launch_min_max(const Tensor& x, const kernels::Layout& layout, const Tensor& low, const Tensor& high);
void launch_histogram(const Tensor& x, const Tensor& counts);
void launch_sweep(const kernels::Sweep& job, at::Device device);
/// These two are only for a GPU.
void launch_histogram_and_range(const Tensor& x, const Tensor& counts, const Range& range);
void launch_rescaling(const kernels::Rescaling& job, at::Device device);
void launch_pack(const Tensor& codes, const Tensor& packed, int bits);
void launch_unpack(const Tensor& packed, const Tensor& codes, int bits);

}  // namespace wrapq::ops
