#include "core/gpu_gemm.h"

#include <ATen/ops/_int_mm.h>
#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/empty.h>

#include <map>
#include <mutex>

#include "core/ops/launch.h"

namespace wrapq {
namespace {

/// What cuBLAS asks both sizes of a weight to be multiples of.
constexpr int64_t kGemmAlignment = 16;

Tensor integer_sums(const Tensor& codes, const Tensor& weight) {
  constexpr int64_t kFewestRows = 17;
  if (codes.size(0) >= kFewestRows) return at::_int_mm(codes, weight.t());
  // The added rows may hold anything, since their sums are dropped.
  const Tensor padded = codes.new_empty({2 * kGemmAlignment, codes.size(1)});
  padded.slice(0, 0, codes.size(0)).copy_(codes);
  return at::_int_mm(padded, weight.t()).slice(0, 0, codes.size(0));
}

/// The scales come afterwards: with one for each output, LibTorch would round the sums to a half type.
Tensor fp8_sums(const Tensor& codes, const Tensor& weight) {
  const Tensor one = codes.new_ones({}, at::kFloat);
  return at::_scaled_mm(codes, weight.t(), one, one, {}, {}, at::kFloat);
}

/// It takes Ada or later, and LibTorch tells that only by refusing.
bool multiplies_fp8(at::Device device) {
  static std::mutex asking;
  static std::map<at::DeviceIndex, bool> answers;
  const std::lock_guard lock(asking);
  const auto [answer, is_new] = answers.try_emplace(device.index(), true);
  if (!is_new) return answer->second;
  const Tensor codes =
      at::empty({kGemmAlignment, kGemmAlignment}, at::TensorOptions(device).dtype(at::kFloat8_e4m3fn));
  try {
    fp8_sums(codes, codes);
  } catch (const c10::Error&) {
    answer->second = false;
  }
  return answer->second;
}

}  // namespace

bool has_gpu_gemm(const Tensor& weight, at::ScalarType type) {
  if (!weight.is_cuda() || weight.size(0) % kGemmAlignment != 0 || weight.size(1) % kGemmAlignment != 0)
    return false;
  return type == at::kChar || multiplies_fp8(weight.device());
}

Tensor gpu_linear(const Tensor& codes, const Scaling& input, const GpuWeight& weight, const Tensor& bias,
                  at::ScalarType dtype) {
  const bool is_integer = weight.sums.defined();
  const Tensor sums = (is_integer ? integer_sums : fp8_sums)(codes.contiguous(), weight.codes);
  const Tensor scale = weight.scale.flatten().expand({sums.size(1)}).to(at::kFloat).contiguous();
  const Tensor added = bias.defined() ? bias.contiguous() : bias;
  Tensor output = sums.new_empty(sums.sizes(), dtype);
  ops::launch_rescaling({.rows = sums.size(0),
                         .columns = sums.size(1),
                         .sums = sums.const_data_ptr(),
                         .weight_sums = is_integer ? weight.sums.const_data_ptr<int32_t>() : nullptr,
                         .input_zero_point = input.zero_point.item<int32_t>(),
                         .input_scale = input.scale.item<float>(),
                         .weight_scale = scale.const_data_ptr<float>(),
                         .bias = added.defined() ? added.const_data_ptr<float>() : nullptr,
                         .output = {output.mutable_data_ptr(), ops::kernel_type(output)}},
                        output.device());
  return output;
}

}  // namespace wrapq
