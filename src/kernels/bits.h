#pragma once

#include <cstdint>
#include <cstring>

// Marks the arithmetic that g++ and nvcc both compile.
#ifdef __CUDACC__
#define WRAPQ_PORTABLE __host__ __device__ __forceinline__
#define WRAPQ_UNROLL _Pragma("unroll")
#else
#define WRAPQ_PORTABLE inline
#define WRAPQ_UNROLL _Pragma("GCC unroll 16")
#endif

namespace wrapq::kernels {

inline constexpr uint32_t kSignBit = 0x80000000;
inline constexpr uint32_t kInfinityBits = 0x7F800000;  // also the mask of the exponent
inline constexpr uint32_t kNanBits = 0x7FC00000;
inline constexpr int kMantissaBits = 23;

// std::bit_cast, std::min and std::max are host functions to nvcc.
WRAPQ_PORTABLE uint32_t bits_of(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

WRAPQ_PORTABLE float float_of(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/// Keeps `value` if it is NaN.
template <class T>
WRAPQ_PORTABLE T at_least(T value, T bound) {
  return value < bound ? bound : value;
}

/// Keeps `value` if it is NaN.
template <class T>
WRAPQ_PORTABLE T at_most(T value, T bound) {
  return bound < value ? bound : value;
}

WRAPQ_PORTABLE bool is_nan(float value) { return value != value; }

WRAPQ_PORTABLE int64_t divide_up(int64_t count, int64_t step) { return (count + step - 1) / step; }

}  // namespace wrapq::kernels
