// A Comparison as text, HTML and JSON.
#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <ostream>

#include "analysis/html.h"
#include "analysis/scatter_plot.h"

namespace wrapq {
namespace {

constexpr const char* kSummaryTitle = "Quantization Error Summary";
/// Inside the box's borders and margins.
constexpr int kSummaryWidth = 42;

struct SummaryRow {
  std::string label;
  std::string value;
};

std::string metric_text(double value, int decimals, std::string_view unit = "") {
  if (std::isnan(value)) return "n/a";
  const bool tiny = value != 0 && std::abs(value) < std::pow(10, 1 - decimals);
  if (tiny || std::abs(value) >= 1e6) return fmt::format("{:.2e}{}", value, unit);
  return fmt::format("{:.{}f}{}", value, decimals, unit);
}

std::vector<SummaryRow> summary_rows(const Comparison& comparison) {
  std::vector<SummaryRow> rows{{"Mean |diff|", metric_text(comparison.mean_abs_diff, 6)},
                               {"PEIR", metric_text(comparison.peir * 100, 4, " %")},
                               {"SQNR", metric_text(comparison.sqnr_db, 2, " dB")},
                               {"Cosine", metric_text(comparison.cosine, 6)}};
  if (comparison.non_finite > 0) {
    rows.push_back({"Non-finite", fmt::format("{} of {}", comparison.non_finite,
                                              comparison.non_finite + comparison.elements)});
  }
  return rows;
}

/// The end of a name, which is the part that tells outputs apart, in at most `width` bytes.
std::string shortened_name(const std::string& name, size_t width) {
  if (name.size() <= width) return name;
  size_t start = name.size() - (width - 3);
  while (start < name.size() && (name[start] & 0xc0) == 0x80) ++start;  // Not inside a UTF-8 character.
  return "..." + name.substr(start);
}

std::string summary_box(const Comparison& comparison) {
  const auto title = fmt::format("{:─^{}}", fmt::format(" {} ", kSummaryTitle), kSummaryWidth + 2);
  auto text = fmt::format("┌{}┐\n", title);
  auto rows = summary_rows(comparison);
  if (!comparison.others.empty())
    rows.insert(rows.begin(), {"Output", shortened_name(comparison.name, kSummaryWidth - 12)});
  for (const auto& [label, value] : rows)
    text += fmt::format("│ {:<12}{:>{}} │\n", label, value, kSummaryWidth - 12);
  return text + fmt::format("└{}┘\n", repeat_text("─", kSummaryWidth + 2));
}

std::string other_outputs_table(const std::vector<Comparison>& others) {
  if (others.empty()) return "";
  const auto line = [](const std::string& name, const std::vector<SummaryRow>& rows, auto column) {
    auto text = fmt::format("{:<26}", shortened_name(name, 26));
    for (size_t i = 0; i < 4; ++i) text += fmt::format(" {:>12}", rows[i].*column);
    return text + "\n";
  };
  auto text = "\n" + line("Other outputs", summary_rows(others[0]), &SummaryRow::label);
  for (const auto& other : others) {
    text += line(other.name, summary_rows(other), &SummaryRow::value);
    if (other.non_finite > 0) text += fmt::format("  Non-finite: {}\n", summary_rows(other).back().value);
  }
  return text;
}

std::string html_summary_row(const Comparison& comparison) {
  auto html = fmt::format("<tr><th>{}</th>", html_escaped(comparison.name));
  for (const auto& [label, value] : summary_rows(comparison)) html += fmt::format("<td>{}</td>", value);
  return html + (comparison.non_finite > 0 ? "</tr>" : "<td>0</td></tr>");
}

nlohmann::ordered_json comparison_json(const Comparison& comparison) {
  auto others = nlohmann::ordered_json::array();
  for (const auto& other : comparison.others) others.push_back(comparison_json(other));
  return {{"name", comparison.name},
          {"peir", comparison.peir},
          {"mean_abs_diff", comparison.mean_abs_diff},
          {"max_abs_diff", comparison.max_abs_diff},
          {"sqnr_db", comparison.sqnr_db},
          {"cosine", comparison.cosine},
          {"elements", comparison.elements},
          {"non_finite", comparison.non_finite},
          {"others", others}};
}

}  // namespace

std::string Comparison::to_string() const {
  return summary_box(*this) + scatter_plot_text(points) + other_outputs_table(others);
}

std::string Comparison::to_html() const {
  auto html = fmt::format("<div><table><caption>{}</caption><tr><th></th>", kSummaryTitle);
  for (const auto& [label, value] : summary_rows({})) html += fmt::format("<th>{}</th>", label);
  html += "<th>Non-finite</th></tr>" + html_summary_row(*this);
  for (const auto& other : others) html += html_summary_row(other);
  return html + "</table>" + scatter_plot_svg(points) + "</div>";
}

std::string Comparison::to_json() const {
  return comparison_json(*this).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::ostream& operator<<(std::ostream& stream, const Comparison& comparison) {
  return stream << comparison.to_string();
}

}  // namespace wrapq
