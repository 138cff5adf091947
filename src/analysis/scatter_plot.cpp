#include "analysis/scatter_plot.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace wrapq {
namespace {

constexpr int kPlotTicks = 5;
/// Each is one more than a multiple of the gaps between ticks, so that ticks fall on cells.
constexpr int kPlotRows = 21;
constexpr int kPlotColumns = 57;

/// The range of both axes.
class PlotAxis {
 public:
  explicit PlotAxis(const std::vector<Comparison::Point>& points) : low_(points[0].expected), high_(low_) {
    for (const auto& point : points) {
      low_ = std::min({low_, point.expected, point.actual});
      high_ = std::max({high_, point.expected, point.actual});
    }
    if (low_ != high_) return;
    const double margin = std::max(1.0, std::abs(low_) / 2);
    low_ -= margin;
    high_ += margin;
  }

  /// From 0 to 1.
  double share(double value) const {
    const double share = (value - low_) / (high_ - low_);
    return std::isfinite(share) ? std::clamp(share, 0.0, 1.0) : 0;
  }

  int cell(double value, int cells) const {
    return static_cast<int>(std::lround(share(value) * (cells - 1)));
  }

  /// With enough digits to tell it from its neighbours, as far as there is room.
  std::string label(int tick) const {
    const double value = std::lerp(low_, high_, static_cast<double>(tick) / (kPlotTicks - 1));
    const double narrowness = std::log10(std::max(-low_, high_) / (high_ - low_));
    const int digits = narrowness > 1 ? static_cast<int>(std::min(3 + narrowness, 6.0)) : 3;
    return fmt::format("{:.{}g}", value, digits);
  }

 private:
  double low_;
  double high_;
};

using PlotCells = std::array<std::array<const char*, kPlotColumns>, kPlotRows>;

/// Row 0 is the lowest.
PlotCells plot_cells(const std::vector<Comparison::Point>& points, const PlotAxis& axis) {
  PlotCells cells;
  for (auto& row : cells) row.fill(" ");
  for (int column = 0; column < kPlotColumns; ++column) {
    cells[std::lround(column * (kPlotRows - 1.0) / (kPlotColumns - 1))][column] = "·";
  }
  for (const auto& point : points)
    cells[axis.cell(point.actual, kPlotRows)][axis.cell(point.expected, kPlotColumns)] = "•";
  return cells;
}

std::string plot_floor(const PlotAxis& axis, int margin) {
  constexpr int kGap = (kPlotColumns - 1) / (kPlotTicks - 1);
  std::string labels;
  for (int tick = 0; tick < kPlotTicks; ++tick) {
    const auto label = axis.label(tick);
    const int64_t start = margin + 1 + tick * kGap - std::ssize(label) / 2;
    labels.resize(std::max(start, std::ssize(labels) + (tick > 0 ? 1 : 0)), ' ');
    labels += label;
  }
  return fmt::format("{0:{1}}└┬{2}\n{3}\n{0:{1}} {4:>{5}}\n", "", margin,
                     repeat_text(repeat_text("─", kGap - 1) + "┬", kPlotTicks - 1), labels,
                     "float   (• a value, · the diagonal)", kPlotColumns);
}

}  // namespace

std::string repeat_text(std::string_view piece, int64_t count) {
  std::string text;
  for (int64_t i = 0; i < count; ++i) text += piece;
  return text;
}

std::string scatter_plot_text(const std::vector<Comparison::Point>& points) {
  if (points.empty()) return "";
  constexpr int kGap = (kPlotRows - 1) / (kPlotTicks - 1);
  const PlotAxis axis(points);
  const auto cells = plot_cells(points, axis);
  int margin = 0;
  for (int tick = 0; tick < kPlotTicks; ++tick)
    margin = std::max(margin, static_cast<int>(axis.label(tick).size()) + 1);

  std::string text = "quantized\n";
  for (int row = kPlotRows - 1; row >= 0; --row) {
    const bool ticked = row % kGap == 0;
    text += fmt::format("{:>{}} {}", ticked ? axis.label(row / kGap) : "", margin - 1, ticked ? "┤" : "│");
    for (const char* cell : cells[row]) text += cell;
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text + plot_floor(axis, margin);
}

std::string scatter_plot_svg(const std::vector<Comparison::Point>& points) {
  if (points.empty()) return "";
  constexpr int kSide = 320;
  const PlotAxis axis(points);
  // The origin is the plot's top left corner. currentColor follows a notebook's light or dark theme.
  auto svg = fmt::format(
      R"svg(<svg xmlns="http://www.w3.org/2000/svg" width="{1}" height="{2}" viewBox="-90 -15 {1} {2}" role="img" )svg"
      R"svg(aria-label="quantized against float" font-size="11" fill="currentColor" text-anchor="middle">)svg"
      R"svg(<path d="M0 0V{0}H{0}" fill="none" stroke="currentColor"/>)svg"
      R"svg(<path d="M0 {0}L{0} 0" stroke="currentColor" stroke-dasharray="4" opacity="0.5"/>)svg"
      R"svg(<text x="{3}" y="{4}">float</text><text transform="rotate(-90)" x="-{3}" y="-76">quantized</text>)svg",
      kSide, kSide + 130, kSide + 60, kSide / 2, kSide + 36);
  for (int tick = 0; tick < kPlotTicks; ++tick) {
    const int along = tick * kSide / (kPlotTicks - 1);
    svg += fmt::format(R"(<text x="{0}" y="{1}">{3}</text><text x="-6" y="{2}" text-anchor="end">{3}</text>)",
                       along, kSide + 16, kSide - along + 4, axis.label(tick));
  }
  svg += R"(<g fill="#2a7ab9" fill-opacity="0.6">)";
  for (const auto& point : points) {
    svg += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="1.6"/>)", axis.share(point.expected) * kSide,
                       (1 - axis.share(point.actual)) * kSide);
  }
  return svg + "</g></svg>";
}

}  // namespace wrapq
