#include "kernels/cuda/kernels.h"
#include "kernels/cuda/threads.cuh"
#include "kernels/statistics.h"

namespace wrapq::kernels::cuda {
namespace {

using Count = unsigned long long;

// All bins do not fit in shared memory. A block keeps those of the magnitudes from 2^-20 to 2^12 there, in
// both signs, and zero's. The rare others go straight to the result.
constexpr unsigned kWindowStart = (127 - 20) << 7;
constexpr unsigned kWindowSize = 32 << 7;
constexpr unsigned kNegativeBins = kBins / 2;
constexpr unsigned kZeroSlot = 2 * kWindowSize;
/// Fewer would not pay for adding up the block's slots.
constexpr int64_t kElementsInCounter = 16 * kPackSize;

__device__ bool is_in_window(unsigned bin) { return (bin - kWindowStart) % kNegativeBins < kWindowSize; }

/// Zero's bin lies below the window, and wraps around to beyond it.
__device__ unsigned slot_of_bin(unsigned bin) {
  return at_most(bin - kWindowStart - bin / kNegativeBins * (kNegativeBins - kWindowSize), kZeroSlot);
}

__device__ unsigned bin_of_slot(unsigned slot) {
  return slot == kZeroSlot ? 0 : slot / kWindowSize * kNegativeBins + kWindowStart + slot % kWindowSize;
}

/// Outside the window values tend to repeat, as a mask's do, and would queue up at their bin.
struct Repeats {
  __device__ void add(unsigned next, Count* counts) {
    if (next != bin) flush(counts);
    bin = next;
    ++count;
  }

  __device__ void flush(Count* counts) {
    if (count > 0) atomicAdd(counts + bin, Count{count});
    count = 0;
  }

  unsigned bin = 0;
  unsigned count = 0;
};

template <class T>
__global__ void count_bins(const T* x, int64_t size, Count* counts) {
  __shared__ unsigned slots[kZeroSlot + 1];
  for (unsigned slot = threadIdx.x; slot <= kZeroSlot; slot += kBlockSize) slots[slot] = 0;
  __syncthreads();
  Repeats rare;
  const auto count_pack = [&](const Pack<float>& pack, int count) {
    bool has_rare = false;
    WRAPQ_UNROLL
    for (int i = 0; i < kPackSize; ++i) {
      const unsigned bin = bin_of(pack.values[i]);
      const bool has_slot = is_in_window(bin) | (bin == 0);
      if (has_slot & (i < count)) atomicAdd(slots + slot_of_bin(bin), 1U);
      has_rare |= !has_slot;
    }
    if (!has_rare) return;
    WRAPQ_UNROLL
    for (int i = 0; i < kPackSize; ++i) {
      const unsigned bin = bin_of(pack.values[i]);
      if (i < count && bin != 0 && !is_in_window(bin)) rare.add(bin, counts);
    }
  };
  for_each_pack(x, thread_number() * kPackSize, size, thread_count() * kPackSize, kPackSize, count_pack);
  rare.flush(counts);
  __syncthreads();
  for (unsigned slot = threadIdx.x; slot <= kZeroSlot; slot += kBlockSize) {
    if (slots[slot] > 0) atomicAdd(counts + bin_of_slot(slot), Count{slots[slot]});
  }
}

}  // namespace

void histogram(Source x, int64_t size, int64_t* counts, void* stream) {
  const int64_t threads = at_most(divide_up(size, kElementsInCounter), kLoopingThreads);
  with_floats(x, [&]<class T>(const T* data) {
    launch(count_bins<T>, threads, stream, data, size, reinterpret_cast<Count*>(counts));
  });
}

}  // namespace wrapq::kernels::cuda
