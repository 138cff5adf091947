#include "wrapq/kernels/format.h"

#include <array>
#include <charconv>
#include <optional>
#include <stdexcept>

#include "kernels/grids.h"

namespace wrapq {
namespace {

struct NamedFormat {
  std::string_view name;
  std::string_view short_name;
  Format format;
};

constexpr std::array<NamedFormat, 5> kNamedFormats{{
    {"fp8_e4m3", "fp8", {Format::Kind::e4m3, 8, true}},
    {"fp8_e5m2", "fp8_e5m2", {Format::Kind::e5m2, 8, true}},
    {"fp4_e2m1", "fp4", {Format::Kind::e2m1, 4, true}},
    {"nf4", "nf4", {Format::Kind::nf4, 4, true}},
    {"bnb_fp4", "bnb_fp4", {Format::Kind::bnb_fp4, 4, true}},
}};

std::optional<Format> integer_format_named(std::string_view name) {
  const bool is_signed = !name.starts_with('u');
  name.remove_prefix(is_signed ? 0 : 1);
  if (!name.starts_with("int") || name.starts_with("int0")) return {};
  int bits = 0;
  const char* end = name.data() + name.size();
  if (std::from_chars(name.data() + 3, end, bits).ptr != end || bits < 2 || bits > 16) return {};
  return Format{Format::Kind::integer, bits, is_signed};
}

}  // namespace

Format Format::named(std::string_view name) {
  if (const auto format = integer_format_named(name)) return *format;
  for (const auto& entry : kNamedFormats) {
    if (name == entry.name || name == entry.short_name) return entry.format;
  }
  throw std::invalid_argument(
      "there is no format '" + std::string(name) +
      "'. Use int2 to int16, uint2 to uint16, fp8_e4m3, fp8_e5m2, fp4_e2m1, nf4 or bnb_fp4.");
}

std::string Format::name() const {
  for (const auto& entry : kNamedFormats) {
    if (kind == entry.format.kind) return std::string(entry.name);
  }
  return (is_signed ? "int" : "uint") + std::to_string(bits);
}

float Format::lowest() const {
  if (!is_integer()) return -highest();
  return is_signed ? -highest() - 1 : 0;
}

float Format::highest() const {
  if (is_integer()) return static_cast<float>((1 << (is_signed ? bits - 1 : bits)) - 1);
  return is_table() ? 1 : kernels::float_grid(kind).highest;
}

}  // namespace wrapq
