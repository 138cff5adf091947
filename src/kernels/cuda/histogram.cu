#include "kernels/cuda/extremes.cuh"
#include "kernels/cuda/kernels.h"

namespace wrapq::kernels::cuda {
namespace {

using Count = unsigned long long;

// All bins do not fit in shared memory. For each sign, a block keeps zero's there, and those of the
// magnitudes from 2^-20 to 2^12. The rare others go straight to the result.
constexpr unsigned kBinsInOctave = 128;
constexpr unsigned kWindowStart = (127 - 20) * kBinsInOctave;
constexpr unsigned kWindowSize = 32 * kBinsInOctave;
constexpr float kWindowEnd = 0x1p12F;
/// Moves the window down to the smallest normal float, one octave of bins above zero.
constexpr float kLowering = 0x1p-106F;
constexpr unsigned kSlotsInSign = kBinsInOctave + kWindowSize;
constexpr unsigned kNegativeBins = kBins / 2;
/// Where the bin of a magnitude lies in a pattern whose sign has been shifted out.
constexpr int kBinShift = 17;
/// Each block adds its slots to the result, so few large blocks cost less than many small ones.
constexpr int kCountersInBlock = 1024;
/// Fewer would not pay for adding up the block's slots.
constexpr int64_t kElementsInCounter = 4 * kPackSize;

/// For zero or a value in the window. Integer instructions are what limits this kernel, hence the product.
__device__ unsigned slot_of(float value) {
  const unsigned bin = bin_of(value * kLowering);
  // A positive value's difference wraps around.
  return at_most(bin, bin - (kNegativeBins - kSlotsInSign));
}

__device__ unsigned bin_of_slot(unsigned slot) {
  const unsigned offset = slot % kSlotsInSign;
  return slot / kSlotsInSign * kNegativeBins + (offset == 0 ? 0 : offset - kBinsInOctave + kWindowStart);
}

/// Whether a pack has a value that is neither in the window nor in a bin of zero.
__device__ bool has_rare(const Pack<float>& pack, Span span) {
  unsigned least = UINT32_MAX;
  // Less one bin, zero wraps around to the top.
  WRAPQ_UNROLL
  for (const float value : pack.values) least = at_most(least, (bits_of(value) << 1) - (1U << kBinShift));
  return least < (kWindowStart - 1) << kBinShift || !(span.low > -kWindowEnd) || span.high >= kWindowEnd;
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
__global__ __launch_bounds__(kCountersInBlock) void count_bins(const T* x, int64_t size, Count* counts,
                                                               Bounds bounds, float ceiling) {
  __shared__ unsigned slots[2 * kSlotsInSign];
  __shared__ int32_t low;
  __shared__ int32_t high;
  Extremes extremes;
  for (unsigned slot = threadIdx.x; slot < 2 * kSlotsInSign; slot += kCountersInBlock) slots[slot] = 0;
  if (threadIdx.x == 0) {
    low = extremes.low;
    high = extremes.high;
  }
  __syncthreads();

  Repeats rare;
  const auto count_pack = [&](const Pack<float>& pack, int count) {
    const Span span(pack);
    if (count == kPackSize && !has_rare(pack, span)) {
      extremes.merge({key_of(span.low), key_of(span.high)});
      WRAPQ_UNROLL
      for (const float value : pack.values) atomicAdd(slots + slot_of(value), 1U);
      return;
    }
    add_pack(extremes, pack, span, ceiling);
    WRAPQ_UNROLL
    for (int i = 0; i < kPackSize; ++i) {
      if (i >= count) break;
      const unsigned bin = bin_of(pack.values[i]);
      const unsigned magnitude = bin % kNegativeBins;
      if (magnitude == 0 || magnitude - kWindowStart < kWindowSize) {
        atomicAdd(slots + slot_of(pack.values[i]), 1U);
      } else {
        rare.add(bin, counts);
      }
    }
  };
  const int64_t first = (int64_t{blockIdx.x} * kCountersInBlock + threadIdx.x) * kPackSize;
  for_each_pack(x, first, size, int64_t{gridDim.x} * kCountersInBlock * kPackSize, kPackSize, count_pack);
  rare.flush(counts);
  merge_in_team(extremes, kWarpSize);
  if (threadIdx.x % kWarpSize == 0) publish({&low, &high, 1}, 0, extremes);
  __syncthreads();

  for (unsigned slot = threadIdx.x; slot < 2 * kSlotsInSign; slot += kCountersInBlock) {
    if (slots[slot] > 0) atomicAdd(counts + bin_of_slot(slot), Count{slots[slot]});
  }
  if (threadIdx.x == 0 && bounds.count > 0) publish(bounds, 0, {low, high});
}

}  // namespace

void histogram(Source x, int64_t size, int64_t* counts, Bounds bounds, void* stream) {
  const int64_t blocks = at_most(divide_up(size, kElementsInCounter * kCountersInBlock), multiprocessors());
  const float ceiling = mask_ceiling(x.type);
  if (bounds.count > 0) clear(bounds, stream);
  with_floats(x, [&]<class T>(const T* data) {
    launch<kCountersInBlock>(count_bins<T>, blocks * kCountersInBlock, stream, data, size,
                             reinterpret_cast<Count*>(counts), bounds, ceiling);
  });
  if (bounds.count > 0) finish(bounds, ceiling, stream);
}

}  // namespace wrapq::kernels::cuda
