// What the kernels that find extremes share.
#pragma once

#include "kernels/cuda/threads.cuh"
#include "kernels/statistics.h"

namespace wrapq::kernels::cuda {

/// A kernel that publishes into `bounds` is queued between these two.
void clear(Bounds bounds, void* stream);
void finish(Bounds bounds, float ceiling, void* stream);

/// Bounds only widen, so even a stale reading of them tells when an atomic is needless.
__device__ inline void publish(Bounds bounds, int64_t slice, Extremes extremes) {
  const Extremes seen{bounds.low[slice], bounds.high[slice]};
  if (extremes.low < seen.low) atomicMin(bounds.low + slice, extremes.low);
  if (extremes.high > seen.high) atomicMax(bounds.high + slice, extremes.high);
}

/// Merges within each team of `size` neighbouring threads, a power of two. A whole warp must call it.
__device__ inline void merge_in_team(Extremes& extremes, int size) {
  constexpr unsigned kWholeWarp = 0xFFFFFFFF;
  for (int distance = size / 2; distance > 0; distance /= 2) {
    extremes.merge({__shfl_xor_sync(kWholeWarp, extremes.low, distance),
                    __shfl_xor_sync(kWholeWarp, extremes.high, distance)});
  }
}

/// The least and the greatest value of a pack, mask values included. A NaN shows in `low`.
struct Span {
  __device__ explicit Span(const Pack<float>& pack) : low(pack.values[0]), high(low) {
    WRAPQ_UNROLL
    for (int i = 1; i < kPackSize; ++i) {
      asm("min.NaN.f32 %0, %0, %1;" : "+f"(low) : "f"(pack.values[i]));
      high = fmaxf(high, pack.values[i]);
    }
  }

  float low;
  float high;
};

/// Keys cost more than a load, so only a pack's two extremes get them, unless it holds a mask value or NaN.
__device__ inline void add_pack(Extremes& extremes, const Pack<float>& pack, Span span, float ceiling) {
  if (span.low > ceiling) return extremes.merge({key_of(span.low), key_of(span.high)});
  WRAPQ_UNROLL
  for (const float value : pack.values) extremes.add(value, ceiling);
}

}  // namespace wrapq::kernels::cuda
