#include "wrapq/core/recipe.h"

#include <algorithm>

#include "core/json.h"
#include "core/json_object.h"
#include "core/names.h"
#include "wrapq/core/step.h"

namespace wrapq {
namespace {

constexpr int kRecipeVersion = 1;
constexpr std::array<std::string_view, 3> kPlacementNames{"matmuls", "attention", "everything"};
constexpr std::array<std::pair<const char*, std::optional<Spec> Recipe::*>, 5> kRecipeSpecs{{
    {"weights", &Recipe::weights},
    {"tables", &Recipe::tables},
    {"inputs", &Recipe::inputs},
    {"activations", &Recipe::activations},
    {"kv_cache", &Recipe::kv_cache},
}};

void refuse_unknown_keys(const Json& object, std::string_view kind, const std::vector<std::string>& known) {
  if (!object.is_object()) fail("a {} must be a JSON object, not {}.", kind, object.type_name());
  for (const auto& item : object.items()) {
    if (std::find(known.begin(), known.end(), item.key()) != known.end()) continue;
    fail("a {} has no key '{}'. The nearest are {}.", kind, item.key(), nearest_names(item.key(), known));
  }
}

/// Leaves `value` alone if the key is absent or null.
template <class Stored, class Field>
void read_key(const Json& object, const char* key, Field& value) {
  if (!object.contains(key) || object[key].is_null()) return;
  if constexpr (std::is_same_v<Stored, int64_t>) whole_number(object[key], key);
  try {
    value = object[key].template get<Stored>();
  } catch (const Json::exception&) {
    fail("the key '{}' cannot be {}.", key, object[key].dump());
  }
}

void read_overrides(const Json& json, Recipe& recipe) {
  if (!json.is_array()) fail("a recipe's 'overrides' must be a list of {{\"pattern\", \"spec\"}} objects.");
  for (const Json& entry : json) {
    refuse_unknown_keys(entry, "recipe override", {"pattern", "spec"});
    std::string pattern;
    read_key<std::string>(entry, "pattern", pattern);
    recipe.overrides.emplace_back(pattern, spec_from_json(entry.value("spec", Json())));
  }
}

}  // namespace

std::string placement_name(Placement placement) {
  return std::string(kPlacementNames.at(static_cast<size_t>(placement)));
}

Placement placement_named(std::string_view name) {
  return enum_named<Placement>("placement", kPlacementNames, name);
}

Json parse_versioned(const std::string& text, const std::string& kind, int newest_version) {
  constexpr int kDeepest = 16;
  check_json_depth(text, "the " + kind, kDeepest);
  Json json;
  try {
    // An object that keeps its order would search all its keys to add one.
    json = nlohmann::json::parse(text);
  } catch (const Json::exception& error) {
    fail("the {} is not JSON: {}", kind, error.what());
  }
  if (!json.is_object() || !json.contains("version")) {
    fail("a {} must be a JSON object with \"version\": {}.", kind, newest_version);
  }
  if (json["version"] != newest_version) {
    fail("the {} has version {}, and this wrapq reads version {}. Upgrade wrapq.", kind,
         json["version"].dump(), newest_version);
  }
  return json;
}

int64_t whole_number(const Json& json, std::string_view key) {
  if (!json.is_number_integer() || (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX))
    fail("the key '{}' cannot be {}: it takes a whole number.", key, json.dump());
  return json.get<int64_t>();
}

Json spec_to_json(const Spec& spec) {
  Json json{{"format", spec.format}};
  if (spec.granularity) json["granularity"] = granularity_name(*spec.granularity);
  if (spec.axis) json["axis"] = *spec.axis;
  if (spec.group_size > 0) json["group_size"] = spec.group_size;
  if (spec.symmetric) json["symmetric"] = *spec.symmetric;
  if (spec.dynamic) json["dynamic"] = true;
  if (spec.power_of_two) json["power_of_two"] = true;
  if (spec.float16_scale) json["float16_scale"] = true;
  if (spec.fp8_scale) json["fp8_scale"] = true;
  if (spec.searched) json["searched"] = true;
  json["observer"] = spec.observer;
  if (!spec.observer_options.empty()) json["observer_options"] = spec.observer_options;
  return json;
}

Spec spec_from_json(const Json& json) {
  if (json.is_string()) return {json.get<std::string>()};
  refuse_unknown_keys(json, "spec",
                      {"format", "granularity", "axis", "group_size", "symmetric", "dynamic", "power_of_two",
                       "float16_scale", "searched", "fp8_scale", "observer", "observer_options"});
  Spec spec;
  std::string granularity;
  read_key<std::string>(json, "format", spec.format);
  read_key<std::string>(json, "granularity", granularity);
  if (!granularity.empty()) spec.granularity = granularity_named(granularity);
  read_key<int64_t>(json, "axis", spec.axis);
  read_key<int64_t>(json, "group_size", spec.group_size);
  read_key<bool>(json, "symmetric", spec.symmetric);
  read_key<bool>(json, "dynamic", spec.dynamic);
  read_key<bool>(json, "power_of_two", spec.power_of_two);
  read_key<bool>(json, "float16_scale", spec.float16_scale);
  read_key<bool>(json, "fp8_scale", spec.fp8_scale);
  read_key<bool>(json, "searched", spec.searched);
  read_key<std::string>(json, "observer", spec.observer);
  read_key<std::map<std::string, double>>(json, "observer_options", spec.observer_options);
  return spec;
}

std::string Recipe::to_json() const {
  Json json{{"version", kRecipeVersion}, {"preset", preset}, {"target", target}};
  json["placement"] = placement_name(placement);
  for (const auto& [key, member] : kRecipeSpecs)
    json[key] = this->*member ? spec_to_json(*(this->*member)) : Json();
  json["steps"] = steps;
  json["step_samples"] = step_samples;
  json["written_samples"] = written_samples;
  json["optional_steps"] = optional_steps;
  json["float16"] = float16;
  json["skip_ops"] = skip_ops;
  json["accuracy_level"] = accuracy_level;
  json["skip"] = skip;
  json["overrides"] = Json::array();
  for (const auto& [pattern, spec] : overrides) {
    json["overrides"].push_back({{"pattern", pattern}, {"spec", spec_to_json(spec)}});
  }
  return json.dump(2);
}

Recipe Recipe::from_json(const std::string& text) {
  const Json json = parse_versioned(text, "recipe", kRecipeVersion);
  refuse_unknown_keys(json, "recipe",
                      {"version", "preset", "target", "placement", "weights", "tables", "inputs",
                       "activations", "kv_cache", "steps", "step_samples", "written_samples",
                       "optional_steps", "float16", "skip_ops", "accuracy_level", "skip", "overrides"});
  Recipe recipe;
  read_key<std::string>(json, "preset", recipe.preset);
  std::string target;
  read_key<std::string>(json, "target", target);
  recipe = Recipe(recipe.preset, target);
  std::string placement = placement_name(recipe.placement);
  read_key<std::string>(json, "placement", placement);
  recipe.placement = placement_named(placement);
  for (const auto& [key, member] : kRecipeSpecs) {
    if (!json.contains(key)) continue;
    recipe.*member = json[key].is_null() ? std::nullopt : std::optional(spec_from_json(json[key]));
  }
  read_key<std::vector<std::string>>(json, "steps", recipe.steps);
  read_key<int64_t>(json, "step_samples", recipe.step_samples);
  read_key<int64_t>(json, "written_samples", recipe.written_samples);
  read_key<bool>(json, "optional_steps", recipe.optional_steps);
  read_key<bool>(json, "float16", recipe.float16);
  read_key<std::vector<std::string>>(json, "skip_ops", recipe.skip_ops);
  read_key<int64_t>(json, "accuracy_level", recipe.accuracy_level);
  read_key<std::vector<std::string>>(json, "skip", recipe.skip);
  if (json.contains("overrides")) read_overrides(json["overrides"], recipe);
  return recipe;
}

void Recipe::validate() const {
  Target::named(target);
  for (const auto& [key, member] : kRecipeSpecs) {
    if (this->*member) (this->*member)->validate();
  }
  for (const auto& entry : overrides) entry.second.validate();
  for (const std::string& step : steps) make_step(step);
  if (accuracy_level < 0 || accuracy_level > 4)
    fail("an accuracy level is from 0 to 4, not {}.", accuracy_level);
  if (step_samples < 1) fail("steps need at least one sample, and step_samples is {}.", step_samples);
  constexpr int64_t kMostWritten = 1 << 16;
  if (written_samples < 0 || written_samples > kMostWritten)
    fail("written_samples is from 0 to {}, not {}.", kMostWritten, written_samples);
}

}  // namespace wrapq
