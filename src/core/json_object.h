#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "wrapq/core/error.h"

namespace wrapq {

/// Copying and printing JSON recurse, so depth is limited before anything is built.
inline void check_json_depth(std::string_view text, std::string_view place, int deepest = 64) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      quoted = !quoted;
    } else if (quoted) {
      i += c == '\\' ? 1 : 0;
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > deepest) {
      fail("{} is nested more than {} deep. Check that it is the right file.", place, deepest);
    }
  }
}

/// Parses a file's JSON object. `place` names the file in errors.
inline nlohmann::json parse_json_object(std::string_view text, std::string_view place) {
  check_json_depth(text, place);
  try {
    auto object = nlohmann::json::parse(text);
    if (!object.is_object()) fail("{} must be a JSON object, not {}.", place, object.type_name());
    return object;
  } catch (const nlohmann::json::parse_error& error) {
    fail("{} is not valid JSON at byte {} of {}. Mend it, or download it again.", place, error.byte,
         text.size());
  } catch (const nlohmann::json::out_of_range&) {
    fail("{} holds a number that is too large. Mend it, or download it again.", place);
  }
}

/// The start of `value`, for an error message.
inline std::string json_excerpt(const nlohmann::json& value) {
  constexpr size_t kLength = 60;
  const auto text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() <= kLength ? text : text.substr(0, kLength) + "...";
}

}  // namespace wrapq
