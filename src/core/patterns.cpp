#include "core/patterns.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "core/names.h"

namespace wrapq {

bool pattern_covers(const std::string& pattern, const std::string& name) {
  // Or `*Norm*` would match by class too.
  if (pattern.starts_with('<') != name.starts_with('<')) return false;
  for (std::string part = name; !part.empty(); part = parent_name(part)) {
    if (fnmatch(pattern.c_str(), part.c_str(), 0) == 0) return true;
  }
  return false;
}

bool pattern_covers(const std::string& pattern, const Site& site) {
  const auto covers = [&](const std::string& name) { return pattern_covers(pattern, name); };
  return covers(site.name) || std::ranges::any_of(site.aliases, covers);
}

std::string pattern_for_name(const std::string& name) {
  std::string pattern;
  for (const char c : name) {
    if (std::string_view("*?[\\").contains(c)) pattern += '\\';
    pattern += c;
  }
  return pattern;
}

void require_match(const std::string& pattern, const std::string& use,
                   const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (pattern_covers(pattern, name)) return;
  }
  std::set<std::string> seen;
  std::vector<std::string> candidates;
  for (const std::string& name : names) {
    if (pattern.starts_with('<') != name.starts_with('<')) continue;
    for (std::string part = name; !part.empty() && seen.insert(part).second; part = parent_name(part)) {
      candidates.push_back(part);
    }
  }
  // Users often give only the end of a name, so look for that too.
  fail(
      "prepare: the {} pattern '{}' matches no quantizer or module. Patterns match whole names; the nearest "
      "are {}.",
      use, pattern,
      nearest_names(pattern.starts_with('*') || pattern.starts_with('<') ? pattern : "*" + pattern,
                    candidates));
}

}  // namespace wrapq
