#pragma once

#include <string>
#include <vector>

#include "wrapq/analysis/compare.h"

// Quantized against float. Both axes share one range, so that a perfect result lies on the drawn diagonal.
// Without points there is no plot, and the text is empty.
namespace wrapq {

std::string scatter_plot_text(const std::vector<Comparison::Point>& points);
std::string scatter_plot_svg(const std::vector<Comparison::Point>& points);

/// `piece`, `count` times over.
std::string repeat_text(std::string_view piece, int64_t count);

}  // namespace wrapq
