#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "wrapq/kernels/api.h"

namespace wrapq {

/// A set of values that a tensor can be rounded to, before scaling.
struct WRAPQ_API Format {
  enum class Kind : std::uint8_t { integer, e4m3, e5m2, e2m1, nf4, bnb_fp4 };

  Kind kind = Kind::integer;
  int bits = 8;
  bool is_signed = true;

  /// "int2" to "int16", "uint2" to "uint16", "fp8_e4m3", "fp8_e5m2", "fp4_e2m1", "nf4" or "bnb_fp4".
  static Format named(std::string_view name);

  std::string name() const;
  float lowest() const;
  float highest() const;
  bool is_integer() const { return kind == Kind::integer; }
  /// Whether its values are a list, from -1 to 1.
  bool is_table() const { return kind == Kind::nf4 || kind == Kind::bnb_fp4; }
  bool operator==(const Format&) const = default;
};

}  // namespace wrapq
