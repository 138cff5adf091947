// The arithmetic of min/max and the histogram, for the CPU and the GPU.
#pragma once

#include <cfloat>

#include "kernels/jobs.h"

namespace wrapq::kernels {

inline constexpr int kBins = 1 << 16;

WRAPQ_PORTABLE int32_t bin_of(float value) { return static_cast<int32_t>(bits_of(value) >> 16); }

/// Turns a float's pattern into an integer of the same order, and back. NaNs sort beyond the infinities.
/// Unlike those of floats, the minima of integers vectorize, keep NaN, and have atomics on a GPU.
WRAPQ_PORTABLE int32_t ordered(int32_t bits) { return bits ^ ((bits >> 31) & INT32_MAX); }

WRAPQ_PORTABLE int32_t key_of(float value) { return ordered(static_cast<int32_t>(bits_of(value))); }

inline constexpr int32_t kInfinityKey = kInfinityBits;
inline constexpr int32_t kMinusInfinityKey = ~kInfinityKey;

/// Values up to this one are an attention mask's fill. Models scale and add float32's lowest, so half of it
/// counts too. In float16 that would be a value that activations really reach.
WRAPQ_PORTABLE float mask_ceiling(Type type) { return type == Type::float16 ? -65504.0F : -FLT_MAX / 2; }

/// The least and the greatest key of a slice.
struct Extremes {
  int32_t low = kInfinityKey;
  int32_t high = kMinusInfinityKey;

  /// Mask values do reach `high`, but win only if they are alone, which `finished` sees.
  WRAPQ_PORTABLE void add(float value, float ceiling) {
    const int32_t key = key_of(value);
    // With a select in place of these bit operations, g++ does not vectorize the minimum.
    const int32_t is_mask = -static_cast<int32_t>(value <= ceiling);
    merge({(key & ~is_mask) | (INT32_MAX & is_mask), key});
  }

  WRAPQ_PORTABLE void merge(Extremes other) {
    low = at_most(low, other.low);
    high = at_least(high, other.high);
  }

  /// The float32 patterns of the bounds.
  WRAPQ_PORTABLE Extremes finished(float ceiling) const {
    constexpr auto kNan = static_cast<int32_t>(kNanBits);
    const bool has_nan = (low < kMinusInfinityKey) | (high > kInfinityKey);
    const int32_t top = float_of(ordered(high)) <= ceiling ? kMinusInfinityKey : high;
    return {has_nan ? kNan : ordered(low), has_nan ? kNan : ordered(top)};
  }
};

}  // namespace wrapq::kernels
