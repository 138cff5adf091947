#include "kernels/cuda/divisor.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/threads.cuh"

namespace wrapq::kernels::cuda {
namespace {

__device__ Pack<float> centred_sums(const Rescaling& job, int64_t start, int64_t column) {
  if (job.weight_sums == nullptr) return load_as<float>(job.sums, start, kPackSize);
  Pack<int32_t> sums = load_pack(static_cast<const int32_t*>(job.sums) + start, kPackSize);
  const Pack<int32_t> weights = load_pack(job.weight_sums + column, kPackSize);
  WRAPQ_UNROLL
  for (int i = 0; i < kPackSize; ++i) sums.values[i] -= job.input_zero_point * weights.values[i];
  return as_floats(sums);
}

__global__ void rescale_packs(Rescaling job, Divisor columns) {
  const int64_t start = thread_number() * kPackSize;
  if (start >= job.rows * job.columns) return;
  const int64_t column = start % columns;
  const Pack<float> scales = load_pack(job.weight_scale + column, kPackSize);
  const Pack<float> bias = job.bias ? load_pack(job.bias + column, kPackSize) : Pack<float>{};
  Pack<float> pack = centred_sums(job, start, column);
  WRAPQ_UNROLL
  for (int i = 0; i < kPackSize; ++i)
    pack.values[i] = pack.values[i] * job.input_scale * scales.values[i] + bias.values[i];
  store(pack, job.output, start, kPackSize);
}

}  // namespace

void rescale(const Rescaling& job, void* stream) {
  launch(rescale_packs, job.rows * job.columns / kPackSize, stream, job, Divisor(job.columns));
}

}  // namespace wrapq::kernels::cuda
