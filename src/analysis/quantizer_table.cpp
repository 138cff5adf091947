#include "wrapq/analysis/quantizer_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "analysis/html.h"

namespace wrapq {
namespace {

constexpr size_t kTableColumns = 6;
using TableRow = std::array<std::string, kTableColumns>;

std::string stage_of(const Quantizer& quantizer) {
  if (!quantizer.enabled) return "off";
  if (quantizer.training) return "training";
  if (quantizer.frozen()) return "on";
  return quantizer.has_data() || quantizer.has_codes() ? "calibrated" : "waiting";
}

/// One number, or the least and the greatest.
std::string span_of(const Tensor& values, int digits) {
  if (!values.defined() || values.numel() == 0) return "";
  const auto low = values.min().item<double>();
  const auto high = values.max().item<double>();
  return low == high ? fmt::format("{:.{}g}", low, digits)
                     : fmt::format("{:.{}g} to {:.{}g}", low, digits, high, digits);
}

std::vector<TableRow> table_rows(const std::vector<std::shared_ptr<Quantizer>>& quantizers) {
  std::vector<TableRow> rows{{"Quantizer", "Spec", "State", "Scale", "Zero point", "Places"}};
  for (const auto& quantizer : quantizers) {
    const Scaling scaling = quantizer->live_scaling();
    rows.push_back({quantizer->name(), quantizer->spec().describe(), stage_of(*quantizer),
                    span_of(scaling.scale, 3), span_of(scaling.zero_point, 6),
                    std::to_string(1 + quantizer->aliases.size())});
  }
  return rows;
}

}  // namespace

std::string quantizer_table(const std::vector<std::shared_ptr<Quantizer>>& quantizers) {
  const std::vector<TableRow> rows = table_rows(quantizers);
  std::array<size_t, kTableColumns> widths{};
  for (const TableRow& row : rows) {
    for (size_t i = 0; i < kTableColumns; ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const TableRow& row : rows) {
    if (!text.empty()) text += '\n';
    for (size_t i = 0; i + 1 < kTableColumns; ++i) text += fmt::format("{:{}}  ", row[i], widths[i]);
    text += row.back();
  }
  return text;
}

std::string quantizer_table_html(const std::vector<std::shared_ptr<Quantizer>>& quantizers) {
  std::string html = "<table>\n";
  std::string_view tag = "th";
  for (const TableRow& row : table_rows(quantizers)) {
    html += "<tr>";
    for (const std::string& cell : row)
      html += fmt::format(R"(<{0} style="text-align:left">{1}</{0}>)", tag, html_escaped(cell));
    html += "</tr>\n";
    tag = "td";
  }
  return html + "</table>";
}

}  // namespace wrapq
