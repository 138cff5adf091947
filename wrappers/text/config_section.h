#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/json_object.h"
#include "wrapq/wrappers/text/config.h"

namespace wrapq {

/// One object of a `config.json`, read by type. A getter gives nothing for a key that is absent or null, and
/// refuses a wrong value under the key's whole name.
class ConfigSection {
 public:
  using Json = nlohmann::json;
  static constexpr int64_t kMaxLength = int64_t{1} << 40;

  explicit ConfigSection(Json object, std::string prefix = "")
      : object_(std::move(object)), prefix_(std::move(prefix)) {}

  const Json& object() const { return object_; }
  /// True for a null too, which transformers often reads differently from an absent key.
  bool has(const std::string& key) const { return object_.contains(key); }
  Json value(const std::string& key) const { return object_.value(key, Json()); }

  [[noreturn]] void refuse(const std::string& key, std::string_view rule) const {
    fail("config.json: '{}{}' is {}, but {}.", prefix_, key, has(key) ? json_excerpt(value(key)) : "absent",
         rule);
  }

  ConfigSection child(const std::string& key) const {
    return ConfigSection(typed<Json>(key, &Json::is_object, "an object").value_or(Json::object()),
                         prefix_ + key + ".");
  }

  std::optional<bool> flag(const std::string& key) const {
    return typed<bool>(key, &Json::is_boolean, "true or false");
  }

  std::optional<std::string> text(const std::string& key) const {
    return typed<std::string>(key, &Json::is_string, "a string");
  }

  std::optional<double> number(const std::string& key) const {
    const auto found = typed<double>(key, &Json::is_number, "a number");
    if (found && *found < 0) refuse(key, "it must not be negative");
    return found;
  }

  std::optional<int64_t> integer(const std::string& key, int64_t least, int64_t most) const {
    const auto found = value(key);
    if (found.is_null()) return std::nullopt;
    if (!is_within(found, least, most))
      refuse(key, fmt::format("it must be an integer from {} to {}", least, most));
    return found.get<int64_t>();
  }

  /// A lone integer counts as a list of one.
  std::optional<std::vector<int64_t>> integers(const std::string& key, int64_t least, int64_t most) const {
    const auto found = value(key);
    if (found.is_null()) return std::nullopt;
    std::vector<int64_t> list;
    for (const auto& entry : found.is_array() ? found : Json::array({found})) {
      if (!is_within(entry, least, most))
        refuse(key, fmt::format("it must hold integers from {} to {}", least, most));
      list.push_back(entry.get<int64_t>());
    }
    return list;
  }

 private:
  static bool is_within(const Json& value, int64_t least, int64_t most) {
    return value.is_number_integer() && value.get<double>() >= static_cast<double>(least) &&
           value.get<double>() <= static_cast<double>(most);
  }

  template <class T>
  std::optional<T> typed(const std::string& key, bool (Json::*fits)() const, const char* kind) const {
    const auto found = value(key);
    if (found.is_null()) return std::nullopt;
    if (!(found.*fits)()) refuse(key, fmt::format("it must be {}", kind));
    return std::make_optional<T>(found.get<T>());
  }

  Json object_;
  std::string prefix_;
};

}  // namespace wrapq
