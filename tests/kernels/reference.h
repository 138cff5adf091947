// Slow and obvious versions of the formats: a table of every code's value, and a search in it.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

namespace wrapq::reference {

struct Level {
  int code;
  double value;
};

struct Table {
  std::string name;
  std::vector<Level> levels;  // the finite ones, ascending, without -0
  int sign_bit = 0;           // of a format that has -0
  int nan_code = 0;
  bool ties_to_even = true;  // else to the lower level

  /// The level nearest to `quotient`, the code's evenness being judged before the zero point is added.
  Level nearest(double quotient, int zero_point = 0) const {
    const auto above = std::partition_point(levels.begin(), levels.end(), [&](const Level& level) {
      return level.value - zero_point < quotient;
    });
    Level found = above == levels.end() ? levels.back() : *above;
    if (above != levels.begin() && above != levels.end()) {
      const Level below = *(above - 1);
      const auto middle = static_cast<float>((below.value + above->value) / 2 - zero_point);
      const bool tie_goes_down = !ties_to_even || (below.code - zero_point) % 2 == 0;
      if (quotient < middle || (quotient == middle && tie_goes_down)) found = below;
    }
    if (sign_bit != 0 && found.value == 0 && std::signbit(quotient)) return {sign_bit, -0.0};
    return {found.code, found.value - zero_point};
  }
};

inline Table integer_table(int bits, bool is_signed) {
  Table table{(is_signed ? "int" : "uint") + std::to_string(bits)};
  table.nan_code = is_signed ? -(1 << (bits - 1)) : 0;
  for (int code = table.nan_code; code < table.nan_code + (1 << bits); ++code) {
    table.levels.push_back({code, static_cast<double>(code)});
  }
  return table;
}

inline Table float_table(const std::string& name, int exponent_bits, int mantissa_bits, int finite_codes,
                         int nan_code) {
  Table table{name, {}, 1 << (exponent_bits + mantissa_bits), nan_code};
  const int bias = (1 << (exponent_bits - 1)) - 1;
  for (int code = 1 - finite_codes; code < finite_codes; ++code) {
    const int exponent = std::abs(code) >> mantissa_bits;
    const double fraction = std::ldexp(std::abs(code) % (1 << mantissa_bits), -mantissa_bits);
    const double value =
        exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
    table.levels.push_back(code < 0 ? Level{table.sign_bit - code, -value} : Level{code, value});
  }
  return table;
}

inline Table nf4_table() {
  Table table{"nf4", {}, 0, 0, false};
  for (const double value :
       {-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023,
        1.0}) {
    table.levels.push_back({static_cast<int>(table.levels.size()), value});
  }
  return table;
}

inline const std::vector<Table>& all_tables() {
  static const std::vector<Table> tables = [] {
    std::vector<Table> all{float_table("fp8_e4m3", 4, 3, 0x7F, 0x7F),
                           float_table("fp8_e5m2", 5, 2, 0x7C, 0x7F), float_table("fp4_e2m1", 2, 1, 8, 7),
                           nf4_table()};
    for (int bits = 2; bits <= 16; ++bits) {
      for (const bool is_signed : {true, false}) all.push_back(integer_table(bits, is_signed));
    }
    return all;
  }();
  return tables;
}

/// Each level, each midpoint and the floats on both sides of those, and values far outside.
inline std::vector<float> hard_values(const Table& table, int zero_point = 0) {
  std::vector<float> values{-0.0F, 1e-45F, -1e-45F, 1e-30F, 3e9F, -3e9F, 3e38F, -3e38F, INFINITY, -INFINITY};
  double previous = 2 * table.levels.front().value - table.levels[1].value;
  for (const Level& level : table.levels) {
    const auto middle = static_cast<float>((previous + level.value) / 2 - zero_point);
    values.insert(values.end(), {std::nextafter(middle, -INFINITY), middle, std::nextafter(middle, INFINITY),
                                 static_cast<float>(level.value - zero_point)});
    previous = level.value;
  }
  return values;
}

/// Equal bits, or both NaN.
inline bool same(float a, float b) {
  return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) || (std::isnan(a) && std::isnan(b));
}

}  // namespace wrapq::reference
