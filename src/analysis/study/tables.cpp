#include "analysis/study/tables.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace wrapq {
namespace {

constexpr size_t kRowsShown = 8;

std::string or_dash(double value, const std::string& text) { return std::isfinite(value) ? text : "-"; }

std::string percent(double share) { return or_dash(share, fmt::format("{:.0f}%", 100 * share)); }

std::string decibels(double value) { return or_dash(value, fmt::format("{:.1f} dB", value)); }

Table trials_table(const std::string& title, const Study& study, const std::vector<const Trial*>& trials) {
  Table table{title, {"", "SQNR"}};
  for (const Score& score : study.everything.scores) table.head.push_back(score.metric);
  table.head.emplace_back("Size");
  for (const Trial* trial : trials) {
    auto& row = table.rows.emplace_back(std::vector{trial->name, decibels(trial->sqnr_db)});
    for (const Score& score : trial->scores) {
      const double spread = (score.high - score.low) / 2;
      row.push_back(figure_text(score.value) +
                    (spread > 0 && std::isfinite(spread) ? fmt::format(" ± {:.2g}", spread) : ""));
    }
    row.push_back(percent(static_cast<double>(trial->bytes) / static_cast<double>(study.float32.bytes)));
  }
  return table;
}

}  // namespace

std::string figure_text(double value) { return or_dash(value, fmt::format("{:.5g}", value)); }

Table overall_table(const Study& study) {
  std::vector trials{&study.float32, &study.float16};
  if (study.neutral) trials.push_back(&*study.neutral);
  trials.push_back(&study.everything);
  Table table =
      trials_table(fmt::format("Against float32, on {} samples", study.everything.samples), study, trials);
  table.head.insert(table.head.end(), {"Time", "Speed"});
  for (size_t i = 0; i < trials.size(); ++i) {
    const double time = trials[i]->milliseconds;
    table.rows[i].push_back(or_dash(time, fmt::format("{:.3g} ms", time)));
    table.rows[i].push_back(or_dash(time, fmt::format("{:.2f}x", study.float32.milliseconds / time)));
  }
  return table;
}

Table parts_table(const Study& study) {
  std::vector<const Trial*> trials;
  for (const Trial& part : study.parts) trials.push_back(&part);
  Table table = trials_table("Each part quantized alone", study, trials);
  table.head.insert(table.head.end(), {"Float time", "Neutral"});
  for (size_t i = 0; i < trials.size(); ++i)
    table.rows[i].insert(table.rows[i].end(),
                         {percent(trials[i]->time_share), trials[i]->is_neutral ? "yes" : "no"});
  return table;
}

Table worst_tensors_table(const Study& study) {
  std::vector<Study::TensorRecord> tensors = study.tensors;
  std::ranges::stable_sort(tensors, {}, &Study::TensorRecord::sqnr_db);
  tensors.resize(std::min(tensors.size(), kRowsShown));
  Table table{"The worst tensors", {"", "Part", "Format", "SQNR", "Range"}};
  for (const auto& tensor : tensors) {
    table.rows.push_back({tensor.name, tensor.part, tensor.format, decibels(tensor.sqnr_db),
                          fmt::format("{:.3g} to {:.3g}", tensor.low, tensor.high)});
  }
  return table;
}

Table time_table(const Study& study) {
  Table table{"Where the float model's time goes", {"Kernel", "Share"}};
  for (size_t i = 0; i < std::min(study.time_by_op.size(), kRowsShown); ++i)
    table.rows.push_back({study.time_by_op[i].first, percent(study.time_by_op[i].second)});
  return table;
}

std::vector<std::string> remarks_on(const Study& study) {
  std::vector<std::string> clean;
  std::vector<std::string> remarks;
  for (const Study::Probe& probe : study.probes) {
    if (probe.non_finite == 0) clean.push_back(probe.input);
    if (probe.non_finite > 0)
      remarks.push_back(fmt::format("{} outputs are NaN or infinite on {}.", probe.non_finite, probe.input));
  }
  if (!clean.empty()) remarks.push_back(fmt::format("No NaN or infinity on: {}.", fmt::join(clean, ", ")));
  if (std::isfinite(study.most_speedup))
    remarks.push_back(fmt::format(
        "If the quantized layers took no time, the model would run {:.2f}x as fast.", study.most_speedup));
  for (const std::string& gap : study.not_measured) remarks.push_back("Not measured. " + gap);
  return remarks;
}

}  // namespace wrapq
