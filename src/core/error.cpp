#include "wrapq/core/error.h"

#include <algorithm>
#include <numeric>

namespace wrapq {
namespace {

/// Edit distance, where a `*` in `pattern` stands for any run of `text` at no cost.
size_t glob_distance(std::string_view pattern, std::string_view text) {
  std::vector<size_t> row(text.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : pattern) {
    size_t diagonal = row[0];
    if (letter != '*') ++row[0];
    for (size_t j = 1; j <= text.size(); ++j) {
      const size_t above = row[j];
      row[j] = letter == '*'
                   ? std::min(above, row[j - 1])
                   : std::min({above + 1, row[j - 1] + 1, diagonal + (letter == text[j - 1] ? 0 : 1)});
      diagonal = above;
    }
  }
  return row.back();
}

}  // namespace

std::string nearest_names(std::string_view name, const std::vector<std::string>& candidates) {
  constexpr size_t kShown = 3;
  constexpr size_t kLongestName = 256;
  std::vector<std::pair<size_t, size_t>> ranked;
  ranked.reserve(candidates.size());
  for (size_t i = 0; i < candidates.size(); ++i) {
    ranked.emplace_back(glob_distance(name.substr(0, kLongestName), candidates[i]), i);
  }
  std::sort(ranked.begin(), ranked.end());
  std::string text;
  for (size_t i = 0; i < std::min(kShown, ranked.size()); ++i) {
    text += fmt::format("{}'{}'", i == 0 ? "" : ", ", candidates[ranked[i].second]);
  }
  return text;
}

}  // namespace wrapq
