// A study as one HTML page, with inline SVG and no script.
#include <fmt/format.h>

#include <algorithm>

#include "analysis/html.h"
#include "analysis/scatter_plot.h"
#include "analysis/study/tables.h"

namespace wrapq {
namespace {

constexpr const char* kStyle =
    ":root{color-scheme:light dark}body{font:15px/1.45 system-ui,sans-serif;max-width:84em;margin:2em "
    "auto;padding:0 1em}"
    "h2{font-size:1.15em;margin-top:2em}.scroll{overflow-x:auto}table{border-collapse:collapse;font-variant-"
    "numeric:tabular-nums}"
    "td,th{padding:.2em .7em;text-align:right;border-bottom:1px solid #8884;white-space:nowrap}"
    "td:first-child,th:first-child{text-align:left;white-space:normal;overflow-wrap:anywhere;min-width:12em}"
    "svg{max-width:100%;height:auto}td "
    "svg{max-width:none;vertical-align:middle}.good{fill:#2a7ab9}.bad{fill:#d1603d}";

constexpr double kChartWidth = 640;
constexpr double kChartHeight = 220;

/// `picture` gives each row a cell of markup. It stands beside the name, where a wide table still shows it.
std::string html_table(const Table& table, const std::string& picture_head = "",
                       const std::function<std::string(size_t)>& picture = {}) {
  if (table.rows.empty()) return "";
  std::string html = fmt::format(R"(<h2>{}</h2><div class="scroll"><table>)", html_escaped(table.title));
  const auto add_row = [&](const char* tag, std::vector<std::string> cells, const std::string& markup) {
    for (std::string& cell : cells) cell = html_escaped(cell);
    if (picture) cells.insert(cells.begin() + 1, markup);
    html += "<tr>";
    for (const std::string& cell : cells) html += fmt::format("<{0}>{1}</{0}>", tag, cell);
    html += "</tr>";
  };
  add_row("th", table.head, picture_head);
  for (size_t i = 0; i < table.rows.size(); ++i) add_row("td", table.rows[i], picture ? picture(i) : "");
  return html + "</table></div>";
}

double noise_of(const Trial& trial) {
  return std::isnan(trial.sqnr_db) ? 0 : std::min(std::pow(10, -trial.sqnr_db / 20), 10.0);
}

std::string noise_bar(const Trial& part, double most) {
  return fmt::format(
      R"(<svg width="140" height="12" role="img" aria-label="noise"><rect class="{}" width="{:.1f}" height="12"/></svg>)",
      part.is_neutral ? "good" : "bad", most > 0 ? 1 + 139 * noise_of(part) / most : 1);
}

/// Heights are logarithmic, or an outlier's bin would not show.
std::string histogram_svg(const std::vector<int64_t>& counts) {
  if (counts.empty()) return "";
  const double most = std::log1p(static_cast<double>(std::ranges::max(counts)));
  std::string path;
  for (const int64_t count : counts)
    path += fmt::format("V{:.0f}h4", 22 - 22 * std::log1p(static_cast<double>(count)) / most);
  return fmt::format(
      R"(<svg width="{}" height="22" role="img" aria-label="histogram"><path class="good" d="M0 22{}V22z"/></svg>)",
      4 * counts.size(), path);
}

struct ChartPoint {
  double x;
  double y;
  std::string label;
};

std::string chart_svg(const std::vector<ChartPoint>& points, const std::string& across, const std::string& up,
                      bool is_joined) {
  constexpr int kTicks = 4;
  const auto bounds = [&](double ChartPoint::* side) {
    const auto [low, high] = std::ranges::minmax(points, {}, side);
    return std::pair(low.*side, high.*side > low.*side ? high.*side - low.*side : 1);
  };
  const auto [left, width] = bounds(&ChartPoint::x);
  const auto [bottom, height] = bounds(&ChartPoint::y);
  std::string svg = fmt::format(
      R"svg(<svg width="{2}" height="{3}" viewBox="-80 -14 {2} {3}" role="img" aria-label="{4} against {5}" font-size="11" )svg"
      R"svg(fill="currentColor" text-anchor="middle"><path d="M0 0V{1}H{0}" fill="none" stroke="currentColor"/>)svg"
      R"svg(<text x="{6}" y="{7}">{5}</text><text transform="rotate(-90)" x="-{8}" y="-66">{4}</text>)svg",
      kChartWidth, kChartHeight, kChartWidth + 110, kChartHeight + 60, html_escaped(up), html_escaped(across),
      kChartWidth / 2, kChartHeight + 36, kChartHeight / 2);
  for (int tick = 0; tick <= kTicks; ++tick) {
    const double share = static_cast<double>(tick) / kTicks;
    svg +=
        fmt::format(R"(<text x="{}" y="{}">{:.3g}</text><text x="-6" y="{}" text-anchor="end">{:.3g}</text>)",
                    share * kChartWidth, kChartHeight + 16, left + share * width,
                    (1 - share) * kChartHeight + 4, bottom + share * height);
  }
  std::string line;
  for (const ChartPoint& point : points) {
    const double x = (point.x - left) / width * kChartWidth;
    const double y = (1 - (point.y - bottom) / height) * kChartHeight;
    line += fmt::format("{:.1f},{:.1f} ", x, y);
    svg += fmt::format(R"(<circle class="good" cx="{:.1f}" cy="{:.1f}" r="3"><title>{}</title></circle>)", x,
                       y, html_escaped(point.label));
  }
  return svg +
         (is_joined ? fmt::format(R"(<polyline points="{}" fill="none" stroke="#2a7ab9"/>)", line) : "") +
         "</svg>";
}

std::string depth_section(const Study& study) {
  std::vector<ChartPoint> points;
  for (size_t i = 0; i < study.tensors.size(); ++i) {
    const Study::TensorRecord& tensor = study.tensors[i];
    if (std::isfinite(tensor.sqnr_db))
      points.push_back({static_cast<double>(i), tensor.sqnr_db, tensor.name});
  }
  return points.empty() ? ""
                        : "<h2>Error along the depth</h2>" +
                              chart_svg(points, "tensors in the model's order", "SQNR, dB", false);
}

std::string curve_section(const Study& study) {
  const auto megabytes = [](int64_t bytes) { return static_cast<double>(bytes) / 1e6; };
  std::vector<ChartPoint> points{{megabytes(study.float32.bytes), 0, "float32"}};
  for (const Study::CurvePoint& point : study.curve) {
    if (std::isfinite(point.loss))
      points.push_back({megabytes(point.bytes), point.loss, "and " + point.part});
  }
  return "<h2>Size against quality</h2><p>Parts are added from right to left, and their own losses "
         "summed.</p>" +
         chart_svg(points, "weights, MB", "loss in " + study.everything.scores.front().metric, true);
}

std::string tensors_section(const Study& study) {
  Table table{"Every tensor", {"", "Format", "SQNR, dB", "Lowest", "Highest"}};
  for (const Study::TensorRecord& tensor : study.tensors) {
    table.rows.push_back({tensor.name, tensor.format, figure_text(std::round(tensor.sqnr_db * 10) / 10),
                          fmt::format("{:.3g}", tensor.low), fmt::format("{:.3g}", tensor.high)});
  }
  return html_table(table, "Histogram",
                    [&](size_t row) { return histogram_svg(study.tensors[row].histogram); });
}

}  // namespace

std::string Study::to_html() const {
  std::string html = fmt::format(
      R"(<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">)"
      R"(<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">)"
      "<title>{0}: {1}</title><style>{2}</style><h1>{0}: {1}</h1><p>{3}</p><ul>",
      html_escaped(recipe.preset), verdict, kStyle, html_escaped(reason));
  for (const std::string& remark : remarks_on(*this)) html += "<li>" + html_escaped(remark) + "</li>";
  double most = 0;
  for (const Trial& part : parts) most = std::max(most, noise_of(part));
  return html + "</ul>" + html_table(overall_table(*this)) +
         html_table(parts_table(*this), "Noise in the output",
                    [&](size_t row) { return noise_bar(parts[row], most); }) +
         curve_section(*this) + depth_section(*this) + html_table(worst_tensors_table(*this)) +
         html_table(time_table(*this)) + "<h2>The output on the first sample</h2>" +
         scatter_plot_svg(comparison.points) + tensors_section(*this) + "</html>\n";
}

}  // namespace wrapq
