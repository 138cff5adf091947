#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "wrapq/core/spec.h"

namespace wrapq {

using Json = nlohmann::ordered_json;

/// Parses a stored document whose "version" must be known. `kind` names it in errors.
Json parse_versioned(const std::string& text, const std::string& kind, int newest_version);

/// Throws unless `json` is an integer that fits. The library would cut a fraction off, and overflow.
int64_t whole_number(const Json& json, std::string_view key);

Json spec_to_json(const Spec& spec);
/// Takes an object, or just a format's name.
Spec spec_from_json(const Json& json);

}  // namespace wrapq
