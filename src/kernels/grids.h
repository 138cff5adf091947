// The arithmetic of every format, without branches, for the CPU and the GPU.
//
// A grid is a format's set of values before scaling. `round` gives the value nearest to a quotient and keeps
// NaN, `encode` gives that value's code, and `decode` a code's value. Codes travel as floats, which hold them
// exactly, so that every loop has lanes of one width.
#pragma once

#include "kernels/bits.h"
#include "wrapq/kernels/format.h"

namespace wrapq::kernels {

/// The integers from `lowest` to `highest`, less the zero point. NaN gets the lowest code.
struct IntegerGrid {
  float lowest;
  float highest;

  WRAPQ_PORTABLE float round(float quotient, float zero_point) const {
    // Floats near 1.5 * 2^23 are one apart, so the sum rounds half to even. Unlike nearbyint this
    // vectorizes on every CPU, and gives no -0, which integers lack.
    constexpr float kShift = 12582912.0F;
    return (at_most(at_least(quotient, lowest - zero_point), highest - zero_point) + kShift) - kShift;
  }

  WRAPQ_PORTABLE float encode(float quotient, float zero_point) const {
    return is_nan(quotient) ? lowest : round(quotient, zero_point) + zero_point;
  }

  WRAPQ_PORTABLE float decode(float code, float zero_point) const { return code - zero_point; }
};

/// A small float: sign, exponent and mantissa, with subnormals. Overflow and infinity saturate.
struct FloatGrid {
  float highest;
  float smallest_normal;
  int mantissa_bits;
  int sign_shift;
  int highest_code;   // magnitudes above it are NaN, but for `infinity_code`
  int infinity_code;  // past all magnitudes if there is none
  int nan_code;
  int nan_sign;  // the sign bit, if NaN keeps it

  WRAPQ_PORTABLE float round(float quotient, float /*zero_point*/) const {
    const float magnitude = saturated(quotient);
    const float shift = float_of(shift_for(binade_of(magnitude)));
    return float_of(bits_of((magnitude + shift) - shift) | (bits_of(quotient) & kSignBit));
  }

  WRAPQ_PORTABLE float encode(float quotient, float /*zero_point*/) const {
    const float magnitude = saturated(quotient);
    const uint32_t binade = binade_of(magnitude);
    const uint32_t steps = bits_of(magnitude + float_of(shift_for(binade))) - shift_for(binade);
    const auto code = static_cast<int>(steps + ((binade - bits_of(smallest_normal)) >> spare_bits()));
    const auto sign = static_cast<int>(bits_of(quotient) >> 31 << sign_shift);
    return static_cast<float>(is_nan(quotient) ? nan_code | (sign & nan_sign) : code | sign);
  }

  WRAPQ_PORTABLE float decode(float code, float /*zero_point*/) const {
    const auto bits = static_cast<int>(code);
    const int magnitude = bits & ((1 << sign_shift) - 1);
    // Read as if normal, a subnormal code gives the mean of its value and the smallest normal.
    const float normal = float_of((magnitude << spare_bits()) + bits_of(smallest_normal / 2));
    const float finite = normal < smallest_normal ? 2 * normal - smallest_normal : normal;
    const uint32_t special = magnitude == infinity_code ? kInfinityBits : kNanBits;
    const uint32_t sign = static_cast<uint32_t>(bits >> sign_shift) << 31;
    return float_of((magnitude > highest_code ? special : bits_of(finite)) | sign);
  }

  WRAPQ_PORTABLE int spare_bits() const { return kMantissaBits - mantissa_bits; }

  WRAPQ_PORTABLE float saturated(float quotient) const {
    return at_most(float_of(bits_of(quotient) & ~kSignBit), highest);
  }

  /// The power of two that sets the grid's step at `magnitude`.
  WRAPQ_PORTABLE uint32_t binade_of(float magnitude) const {
    return bits_of(at_least(magnitude, smallest_normal)) & kInfinityBits;
  }

  /// The float whose last place is that step: adding it rounds half to even.
  WRAPQ_PORTABLE uint32_t shift_for(uint32_t binade) const {
    return binade + (spare_bits() << kMantissaBits);
  }
};

constexpr FloatGrid float_grid(Format::Kind kind) {
  constexpr FloatGrid kE4M3{448, 0x1p-6F, 3, 7, 0x7E, 0x80, 0x7F, 0x80};
  constexpr FloatGrid kE5M2{57344, 0x1p-14F, 2, 7, 0x7B, 0x7C, 0x7F, 0x80};
  constexpr FloatGrid kE2M1{6, 1, 1, 3, 7, 8, 7, 0};  // has no NaN, and ONNX makes that +6
  if (kind == Format::Kind::e4m3) return kE4M3;
  return kind == Format::Kind::e5m2 ? kE5M2 : kE2M1;
}

/// 16 values from -1 to 1. NormalFloat's (QLoRA, Dettmers et al. 2023) are quantiles of a normal
/// distribution. The others are the FP4 of bitsandbytes, which is not E2M1 and has zero twice. A value
/// halfway between two takes the lower, and NaN gets the lowest code.
template <bool kIsNormal>
struct TableGrid {
  static constexpr int kLevels = 16;

  WRAPQ_PORTABLE static float level(int code) {
    constexpr float kTable[kLevels] = {-1.0F,
                                       -0.6961928009986877F,
                                       -0.5250730514526367F,
                                       -0.39491748809814453F,
                                       -0.28444138169288635F,
                                       -0.18477343022823334F,
                                       -0.09105003625154495F,
                                       0.0F,
                                       0.07958029955625534F,
                                       0.16093020141124725F,
                                       0.24611230194568634F,
                                       0.33791524171829224F,
                                       0.44070982933044434F,
                                       0.5626170039176941F,
                                       0.7229568362236023F,
                                       1.0F};
    constexpr float kMagnitudes[kLevels / 2] = {0, 1.0F / 192, 1.0F / 6, 0.25F, 1.0F / 3, 0.5F, 2.0F / 3, 1};
    if (kIsNormal) return kTable[code];
    return code < kLevels / 2 ? 0 - kMagnitudes[kLevels / 2 - 1 - code] : kMagnitudes[code - kLevels / 2];
  }

  WRAPQ_PORTABLE static bool reaches(float quotient, int code) {
    return quotient > (level(code - 1) + level(code)) / 2;
  }

  WRAPQ_PORTABLE float round(float quotient, float /*zero_point*/) const {
    // Each level passed flips the bits that set it apart from the last. Selects would compile to branches.
    uint32_t bits = bits_of(level(0));
    WRAPQ_UNROLL
    for (int code = 1; code < kLevels; ++code)
      bits ^=
          (bits_of(level(code)) ^ bits_of(level(code - 1))) & -static_cast<uint32_t>(reaches(quotient, code));
    return is_nan(quotient) ? quotient : float_of(bits);
  }

  WRAPQ_PORTABLE float encode(float quotient, float /*zero_point*/) const {
    int passed = 0;
    WRAPQ_UNROLL
    for (int code = 1; code < kLevels; ++code) passed += reaches(quotient, code) ? 1 : 0;
    return static_cast<float>(passed);
  }

  WRAPQ_PORTABLE float decode(float code, float /*zero_point*/) const {
    float value = level(0);
    WRAPQ_UNROLL
    for (int next = 1; next < kLevels; ++next) value = code >= static_cast<float>(next) ? level(next) : value;
    return value;
  }
};

/// A true division, as in ONNX: a product with the reciprocal rounds ties differently.
WRAPQ_PORTABLE float divided(float x, float scale) {
#ifdef __CUDA_ARCH__
  // A zero, of which a ReLU leaves many, sends its whole warp down the slow path of a GPU's division.
  // Without the last product, nvcc sees that the stand-in's quotient is unused, and divides the zero.
  const float quotient = (x == 0 ? scale : x) / scale;
  return x == 0 ? x * scale * quotient : quotient;
#else
  return x / scale;
#endif
}

enum class Operation : uint8_t { fake_quantize, quantize, dequantize };

/// One operation on one grid, as a function of an element, its scale and its zero point.
template <Operation kOperation, class Grid>
struct Arithmetic {
  Grid grid;

  WRAPQ_PORTABLE float operator()(float x, float scale, float zero_point) const {
    if constexpr (kOperation == Operation::fake_quantize) {
      return grid.round(divided(x, scale), zero_point) * scale;
    } else if constexpr (kOperation == Operation::quantize) {
      return grid.encode(divided(x, scale), zero_point);
    } else {
      return grid.decode(x, zero_point) * scale;
    }
  }
};

/// Calls `use` with a format's grid.
template <class Use>
void with_grid(const Format& format, Use use) {
  if (format.is_integer()) return use(IntegerGrid{format.lowest(), format.highest()});
  if (format.kind == Format::Kind::nf4) return use(TableGrid<true>{});
  if (format.kind == Format::Kind::bnb_fp4) return use(TableGrid<false>{});
  return use(float_grid(format.kind));
}

/// Calls `use` with the `Arithmetic` for an operation and a format.
template <class Use>
void with_arithmetic(Operation operation, const Format& format, Use use) {
  with_grid(format, [&]<class Grid>(Grid grid) {
    if (operation == Operation::fake_quantize) return use(Arithmetic<Operation::fake_quantize, Grid>{grid});
    if (operation == Operation::quantize) return use(Arithmetic<Operation::quantize, Grid>{grid});
    return use(Arithmetic<Operation::dequantize, Grid>{grid});
  });
}

}  // namespace wrapq::kernels
