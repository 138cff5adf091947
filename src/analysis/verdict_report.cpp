// A Verdict's grade, and the Verdict as text and JSON.
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <ostream>

#include "wrapq/analysis/verdict.h"

namespace wrapq {
namespace {

using Grade = Verdict::Grade;

/// Past these a measure makes a model degraded, and damaged.
struct Thresholds {
  double degraded;
  double damaged;
};

constexpr Thresholds kKlThresholds{0.03, 0.15};
constexpr Thresholds kRiseThresholds{0.03, 0.15};
constexpr Thresholds kSqnrThresholds{20, 10};
/// Logits may shift together at no cost, so their SQNR counts only where little of them is left.
constexpr Thresholds kLogitSqnrThresholds{3, 3};
constexpr int64_t kFewTokens = 64;

struct Finding {
  Grade grade = Grade::intact;
  std::string reason;
};

/// NaN is past every threshold.
Grade grade_above(double value, const Thresholds& limits) {
  return value <= limits.degraded  ? Grade::intact
         : value <= limits.damaged ? Grade::degraded
                                   : Grade::damaged;
}

double threshold_passed(Grade grade, const Thresholds& limits) {
  return grade == Grade::damaged ? limits.damaged : limits.degraded;
}

Finding kl_finding(double kl) {
  const Grade grade = grade_above(kl, kKlThresholds);
  return {grade, fmt::format("its KL divergence is {} {}", grade == Grade::intact ? "within" : "above",
                             threshold_passed(grade, kKlThresholds))};
}

Finding rise_finding(const Verdict::Perplexity& perplexity) {
  const Grade grade = grade_above(perplexity.rise() - perplexity.margin, kRiseThresholds);
  return {grade, fmt::format("its perplexity rose by more than {:.0f}%",
                             100 * threshold_passed(grade, kRiseThresholds))};
}

Finding sqnr_finding(double sqnr_db, const Thresholds& limits) {
  const Grade grade = grade_above(-sqnr_db, {-limits.degraded, -limits.damaged});
  return {grade, fmt::format("its SQNR is {} {} dB", grade == Grade::intact ? "at least" : "below",
                             threshold_passed(grade, limits))};
}

/// The first of the worst.
Finding deciding_finding(const Verdict& verdict) {
  if (verdict.non_finite > 0) {
    return {Grade::damaged, fmt::format("{} of its output values are NaN or infinite", verdict.non_finite)};
  }
  if (!verdict.predictions) return sqnr_finding(verdict.sqnr_db, kSqnrThresholds);
  std::vector<Finding> findings{kl_finding(verdict.predictions->kl)};
  if (const auto& perplexity = verdict.predictions->perplexity) findings.push_back(rise_finding(*perplexity));
  findings.push_back(sqnr_finding(verdict.sqnr_db, kLogitSqnrThresholds));
  return std::ranges::max(findings, {}, &Finding::grade);
}

std::string measured_on(const Verdict& verdict) {
  static constexpr std::array kSources{
      " of the given data", " that the steps did not fit",
      " that the steps also fitted, for lack of others, so the figures may flatter",
      " of the calibration data", " of the model's own text"};
  const std::string tokens =
      verdict.predictions ? fmt::format(" ({} tokens)", verdict.predictions->tokens) : "";
  return fmt::format("{} sample{}{}{}", verdict.samples, verdict.samples == 1 ? "" : "s", tokens,
                     kSources.at(static_cast<size_t>(verdict.source)));
}

}  // namespace

std::string grade_name(Grade grade) {
  return std::array{"intact", "degraded", "damaged"}.at(static_cast<size_t>(grade));
}

std::string source_name(Verdict::Source source) {
  return std::array{"data", "held_out", "fitted", "calibration", "sampled"}.at(static_cast<size_t>(source));
}

Grade Verdict::grade() const { return deciding_finding(*this).grade; }

std::string Verdict::headline() const {
  const Finding finding = deciding_finding(*this);
  return fmt::format("The model is {}: {}.", grade_name(finding.grade), finding.reason);
}

std::string Verdict::to_string() const {
  std::string text = "Verdict: " + headline();
  const auto add_row = [&](std::string_view label, const std::string& value) {
    text += fmt::format("\n  {:<16} {}", label, value);
  };
  add_row("Measured on", measured_on(*this));
  if (predictions) {
    if (predictions->tokens < kFewTokens)
      add_row("", "So few tokens make the grade a guess. Give it more data.");
    if (const auto& perplexity = predictions->perplexity) {
      add_row("Perplexity",
              fmt::format("{:.2f} in float, {:.2f} quantized ({:+.2f}% ± {:.2f}%)", perplexity->reference,
                          perplexity->quantized, 100 * perplexity->rise(), 100 * perplexity->margin));
    }
    add_row("KL divergence", fmt::format("{:.4f}", predictions->kl));
    add_row("Top-1 agreement", fmt::format("{:.1f}%", 100 * predictions->top1_agreement));
  }
  add_row("SQNR", fmt::format("{:.1f} dB", sqnr_db));
  add_row("Cosine", fmt::format("{:.6f}", cosine));
  if (!worst_tensors.empty()) text += "\n  Worst tensors, by the SQNR of a typical row:";
  for (const TensorError& tensor : worst_tensors) {
    text += fmt::format("\n  {:>7.1f} dB  {} ({})", tensor.sqnr_db, tensor.name, tensor.format);
  }
  if (grade() == Grade::damaged) {
    text +=
        "\n  Do not ship it. Use a preset's steps and more data, or give the worst tensors more bits or skip "
        "them.";
  }
  return text;
}

std::string Verdict::to_json() const {
  using Json = nlohmann::ordered_json;
  Json json{{"grade", grade_name(grade())}, {"headline", headline()}, {"source", source_name(source)},
            {"samples", samples},           {"sqnr_db", sqnr_db},     {"cosine", cosine},
            {"non_finite", non_finite}};
  if (predictions) {
    json["tokens"] = predictions->tokens;
    json["kl"] = predictions->kl;
    json["top1_agreement"] = predictions->top1_agreement;
    if (const auto& perplexity = predictions->perplexity) {
      json["perplexity"] = {{"reference", perplexity->reference},
                            {"quantized", perplexity->quantized},
                            {"rise", perplexity->rise()},
                            {"margin", perplexity->margin}};
    }
  }
  json["worst_tensors"] = Json::array();
  for (const TensorError& tensor : worst_tensors) {
    json["worst_tensors"].push_back(
        {{"name", tensor.name}, {"format", tensor.format}, {"sqnr_db", tensor.sqnr_db}});
  }
  return json.dump(2);
}

std::ostream& operator<<(std::ostream& stream, const Verdict& verdict) {
  return stream << verdict.to_string();
}

}  // namespace wrapq
