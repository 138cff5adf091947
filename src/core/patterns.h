#pragma once

#include <string>
#include <vector>

#include "wrapq/core/site.h"

namespace wrapq {

/// Whether the glob matches `name` or the name of a module above it. `*` crosses dots.
bool pattern_covers(const std::string& pattern, const std::string& name);

/// Whether it covers any name of the site.
bool pattern_covers(const std::string& pattern, const Site& site);

/// The pattern that matches only `name`, whatever characters that has.
std::string pattern_for_name(const std::string& name);

/// Throws, with the nearest names, unless the pattern covers one of `names`. `use` is "skip" or "override".
void require_match(const std::string& pattern, const std::string& use, const std::vector<std::string>& names);

}  // namespace wrapq
