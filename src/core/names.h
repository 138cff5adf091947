#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "wrapq/core/error.h"

namespace wrapq {

/// The value of an enum whose names are listed in order.
template <class Enum, size_t Count>
Enum enum_named(std::string_view kind, const std::array<std::string_view, Count>& names,
                std::string_view name) {
  for (size_t i = 0; i < Count; ++i) {
    if (names[i] == name) return static_cast<Enum>(i);
  }
  fail("there is no {} '{}'. The nearest are {}.", kind, name,
       nearest_names(name, {names.begin(), names.end()}));
}

/// The module that holds `name`; empty at the root.
inline std::string parent_name(const std::string& name) {
  const size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

/// The first few names, quoted, and a count of the rest.
inline std::string some_names(const std::vector<std::string>& names) {
  constexpr size_t kShown = 8;
  std::string text;
  for (size_t i = 0; i < names.size() && i < kShown; ++i)
    text += fmt::format("{}'{}'", i == 0 ? "" : ", ", names[i]);
  return names.size() > kShown ? fmt::format("{} and {} more", text, names.size() - kShown) : text;
}

}  // namespace wrapq
