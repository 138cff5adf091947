#pragma once

#include <bit>
#include <cstdint>

namespace wrapq::kernels::cuda {

/// A positive number that divides by a multiplication and a shift (Granlund and Montgomery, 1994).
class Divisor {
 public:
  explicit Divisor(int64_t value) : value_(value), shift_(std::bit_width(static_cast<uint64_t>(value - 1))) {
    const __uint128_t excess = (uint64_t{1} << shift_) - value;
    factor_ = static_cast<uint64_t>((excess << 64) / value) + 1;
  }

  __host__ __device__ explicit operator int64_t() const { return value_; }

  /// `count` is not negative.
  friend __device__ int64_t operator/(int64_t count, const Divisor& by) {
    return static_cast<int64_t>((__umul64hi(by.factor_, count) + count) >> by.shift_);
  }

  friend __device__ int64_t operator%(int64_t count, const Divisor& by) {
    return count - count / by * by.value_;
  }

 private:
  int64_t value_;
  int shift_;
  uint64_t factor_;
};

}  // namespace wrapq::kernels::cuda
