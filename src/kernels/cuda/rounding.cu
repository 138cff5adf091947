#include "kernels/cuda/kernels.h"
#include "kernels/cuda/threads.cuh"

namespace wrapq::kernels::cuda {
namespace {

template <class Apply>
__global__ void round_packs(Apply apply, Rounding job, bool one_slice) {
  const int64_t start = thread_number() * kPackSize;
  const int count = pack_count(start, job.layout.size());
  if (count == 0) return;
  Pack<float> pack = load(job.input, start, count);
  const auto round_at = [&](int i, int64_t slice) {
    const auto zero_point = static_cast<float>(job.zero_point ? job.zero_point[slice] : 0);
    pack.values[i] = apply(pack.values[i], job.scale[slice], zero_point);
  };
  const auto round_all = [&](int64_t slice) {
    WRAPQ_UNROLL
    for (int i = 0; i < kPackSize; ++i) round_at(i, slice);
  };
  if (one_slice) {  // spares the cursor's divisions
    round_all(0);
  } else if (Cursor cursor(job.layout, start); cursor.run() >= count) {
    round_all(cursor.slice());
  } else {
    // Past the last element the cursor wraps around, so it stays among the scales.
    WRAPQ_UNROLL
    for (int i = 0; i < kPackSize; ++i, cursor.advance(1)) round_at(i, cursor.slice());
  }
  store(pack, job.output, start, count);
}

}  // namespace

void round(const Rounding& job, void* stream) {
  with_arithmetic(job.operation, job.format, [&](auto apply) {
    launch(round_packs<decltype(apply)>, divide_up(job.layout.size(), kPackSize), stream, apply, job,
           job.layout.slices() == 1);
  });
}

}  // namespace wrapq::kernels::cuda
