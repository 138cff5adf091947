#include "kernels/cuda/kernels.h"
#include "kernels/cuda/threads.cuh"
#include "kernels/statistics.h"

namespace wrapq::kernels::cuda {
namespace {

constexpr unsigned kWholeWarp = 0xFFFFFFFF;
// Kernels that end in atomics use only enough threads to fill a large GPU, and each takes many packs.
constexpr int64_t kLoopingThreads = 512 * kBlockSize;

__device__ void publish(Bounds bounds, int64_t slice, Extremes extremes) {
  // Bounds only widen, so even a stale read tells when an atomic is needless.
  if (extremes.low < bounds.low[slice]) atomicMin(bounds.low + slice, extremes.low);
  if (extremes.high > bounds.high[slice]) atomicMax(bounds.high + slice, extremes.high);
}

/// The whole warp must call this, with one slice.
__device__ void publish_for_warp(Bounds bounds, int64_t slice, Extremes extremes) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    extremes.merge({__shfl_xor_sync(kWholeWarp, extremes.low, distance),
                    __shfl_xor_sync(kWholeWarp, extremes.high, distance)});
  }
  if (threadIdx.x % kWarpSize == 0) publish(bounds, slice, extremes);
}

__device__ Extremes extremes_of(const Pack<float>& pack, Type type) {
  Extremes extremes;
  WRAPQ_UNROLL
  for (const float value : pack.values) extremes.add(value, mask_ceiling(type));
  return extremes;
}

__device__ void publish_element(Bounds bounds, int64_t slice, float value, Type type) {
  Extremes extremes;
  extremes.add(value, mask_ceiling(type));
  publish(bounds, slice, extremes);
}

__global__ void clear_bounds(Bounds bounds) {
  const int64_t slice = thread_number();
  if (slice >= bounds.count) return;
  bounds.low[slice] = Extremes{}.low;
  bounds.high[slice] = Extremes{}.high;
}

__global__ void widen_whole(Bounds bounds, Source x, int64_t size) {
  Extremes extremes;
  for (int64_t start = thread_number() * kPackSize; start < size; start += thread_count() * kPackSize) {
    extremes.merge(extremes_of(load(x, start, pack_count(start, size)), x.type));
  }
  publish_for_warp(bounds, 0, extremes);
}

/// For [rows, bounds.count] with a slice a column. A thread takes a pack of columns in every `bands`-th row.
__global__ void widen_columns(Bounds bounds, Source x, int64_t rows, int64_t bands) {
  const int64_t packs = divide_up(bounds.count, kPackSize);
  const int64_t band = thread_number() / packs;
  if (band >= bands) return;
  const int64_t column = thread_number() % packs * kPackSize;
  const int count = pack_count(column, bounds.count);
  Extremes extremes[kPackSize];
  for (int64_t row = band; row < rows; row += bands) {
    const Pack<float> pack = load(x, row * bounds.count + column, count);
    WRAPQ_UNROLL
    for (int i = 0; i < kPackSize; ++i) extremes[i].add(pack.values[i], mask_ceiling(x.type));
  }
  WRAPQ_UNROLL
  for (int i = 0; i < kPackSize; ++i) {
    if (i < count) publish(bounds, column + i, extremes[i]);
  }
}

__global__ void widen_runs(Bounds bounds, Source x, Layout layout) {
  // Threads past the end repeat the last element: that changes no bound, and keeps their warp whole.
  const int64_t start = at_most(thread_number() * kPackSize, layout.size() - 1);
  const int count = pack_count(start, layout.size());
  const Pack<float> pack = load(x, start, count);
  Cursor cursor(layout, start);
  const bool one_run = cursor.run() >= count;
  const int64_t first_slice = __shfl_sync(kWholeWarp, cursor.slice(), 0);
  if (__all_sync(kWholeWarp, one_run && cursor.slice() == first_slice)) {
    publish_for_warp(bounds, first_slice, extremes_of(pack, x.type));
  } else if (one_run) {
    publish(bounds, cursor.slice(), extremes_of(pack, x.type));
  } else {
    WRAPQ_UNROLL
    for (int i = 0; i < kPackSize; ++i, cursor.advance(1)) {
      if (i < count) publish_element(bounds, cursor.slice(), pack.values[i], x.type);
    }
  }
}

__global__ void finish_bounds(Bounds bounds, Type type) {
  const int64_t slice = thread_number();
  if (slice >= bounds.count) return;
  const Extremes patterns = Extremes{bounds.low[slice], bounds.high[slice]}.finished(mask_ceiling(type));
  bounds.low[slice] = patterns.low;
  bounds.high[slice] = patterns.high;
}

// All bins do not fit in shared memory. A block keeps zero's there, and those of the magnitudes from 2^-20
// to 2^12 in both signs. The rare others go straight to the result.
constexpr int kWindowStart = (127 - 20) << 7;
constexpr int kWindowSize = 32 << 7;
constexpr int kZeroSlot = 2 * kWindowSize;
constexpr int kNegativeBins = kBins / 2;

__device__ int bin_of_slot(int slot) {
  return slot == kZeroSlot ? 0 : slot / kWindowSize * kNegativeBins + kWindowStart + slot % kWindowSize;
}

__global__ void count_bins(Source x, int64_t size, unsigned long long* counts) {
  __shared__ unsigned slots[kZeroSlot + 1];
  for (int slot = threadIdx.x; slot <= kZeroSlot; slot += kBlockSize) slots[slot] = 0;
  __syncthreads();
  unsigned zeros = 0;  // after a ReLU, half of all values
  for (int64_t start = thread_number() * kPackSize; start < size; start += thread_count() * kPackSize) {
    const int count = pack_count(start, size);
    const Pack<float> pack = load(x, start, count);
    WRAPQ_UNROLL
    for (int i = 0; i < kPackSize; ++i) {
      if (i >= count) continue;
      const int bin = bin_of(pack.values[i]);
      const int place = bin % kNegativeBins - kWindowStart;
      if (bin == 0) {
        ++zeros;
      } else if (place >= 0 && place < kWindowSize) {
        atomicAdd(slots + bin / kNegativeBins * kWindowSize + place, 1U);
      } else {
        atomicAdd(counts + bin, 1ULL);
      }
    }
  }
  if (zeros > 0) atomicAdd(slots + kZeroSlot, zeros);
  __syncthreads();
  for (int slot = threadIdx.x; slot <= kZeroSlot; slot += kBlockSize) {
    if (slots[slot] > 0) atomicAdd(counts + bin_of_slot(slot), static_cast<unsigned long long>(slots[slot]));
  }
}

int64_t looping_threads(int64_t size) { return at_most(divide_up(size, kPackSize), kLoopingThreads); }

}  // namespace

void min_max(Bounds bounds, Source x, const Layout& layout, void* stream) {
  const int64_t size = layout.size();
  launch(clear_bounds, bounds.count, stream, bounds);
  if (bounds.count == 1) {
    launch(widen_whole, looping_threads(size), stream, bounds, x, size);
  } else if (layout.group == 1) {
    const int64_t rows = size / bounds.count;
    const int64_t packs = divide_up(bounds.count, kPackSize);
    const int64_t bands = at_most(divide_up(rows, kPackSize), divide_up(kLoopingThreads, packs));
    launch(widen_columns, bands * packs, stream, bounds, x, rows, bands);
  } else {
    launch(widen_runs, divide_up(size, kPackSize), stream, bounds, x, layout);
  }
  launch(finish_bounds, bounds.count, stream, bounds, x.type);
}

void histogram(Source x, int64_t size, int64_t* counts, void* stream) {
  launch(count_bins, looping_threads(size), stream, x, size, reinterpret_cast<unsigned long long*>(counts));
}

}  // namespace wrapq::kernels::cuda
