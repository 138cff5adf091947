#include "analysis/study/judge.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "wrapq/core/error.h"
#include "wrapq/core/pipeline.h"

namespace wrapq {
namespace {

/// Student's t for a two-sided 95% interval.
double t_for(size_t count) {
  constexpr std::array kFewest{12.71, 4.30, 3.18, 2.78, 2.57};
  const auto freedom = static_cast<double>(count - 1);
  return count - 2 < kFewest.size() ? kFewest.at(count - 2) : 1.96 + 2.4 / freedom + 3 / (freedom * freedom);
}

double mean_of(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

/// The samples are the same on both sides, so the interval is that of their differences.
Score score_of(const Metric& metric, const std::vector<double>& scores, const std::vector<double>& baseline) {
  const double sign = metric.higher_is_better ? 1 : -1;
  std::vector<double> counted;
  std::vector<double> losses;
  for (size_t i = 0; i < scores.size(); ++i) {
    if (std::isnan(scores[i])) continue;
    counted.push_back(scores[i]);
    // Only the quantized model may have boxes, and the float one then has no wrong ones.
    losses.push_back(sign * ((std::isnan(baseline[i]) ? 1 : baseline[i]) - scores[i]));
  }
  const double loss = mean_of(losses);
  double squares = 0;
  for (const double each : losses) squares += (each - loss) * (each - loss);
  const auto count = static_cast<double>(losses.size());
  const double margin =
      count < 2 ? INFINITY : t_for(losses.size()) * std::sqrt(squares / (count - 1) / count);
  const auto shown = [&](double score) { return metric.shown ? metric.shown(score) : score; };
  const double mean = mean_of(counted);
  const std::array ends{shown(mean - margin), shown(mean + margin)};
  return {metric.name, shown(mean), std::ranges::min(ends), std::ranges::max(ends), loss, margin};
}

}  // namespace

std::vector<Batch> samples_in(Model& model, const std::vector<Batch>& data) {
  std::vector<Batch> samples;
  for (const Batch& batch : data) std::ranges::move(model.split(batch), std::back_inserter(samples));
  if (samples.empty()) fail("the data to measure on holds no sample. A generator can be read only once.");
  return samples;
}

Part whole_of(Model& model, const std::string& name) { return parts_matching(model, {{name, "*"}}).front(); }

Judge::Judge(Model& model, std::vector<Batch> samples, std::vector<Metric> metrics, Progress progress)
    : model_(model),
      samples_(std::move(samples)),
      metrics_(std::move(metrics)),
      progress_(std::move(progress)) {
  for (const Batch& sample : samples_) {
    expected_.push_back(model.run_unrounded(copy_of(sample)));
    if (progress_) progress_("running in float", std::ssize(expected_), std::ssize(samples_));
  }
  for (size_t i = 0; i < samples_.size() && metrics_.empty(); ++i) {
    // A detector may find nothing in the first few.
    std::vector<Metric> suited = usual_metrics(expected_[i], samples_[i]);
    if (suited.front().name != "cosine" || i + 1 == samples_.size()) metrics_ = std::move(suited);
  }
  metrics_.push_back(metric_named("sqnr"));
  extend(baseline_, samples_.size(), [&](size_t sample) { return expected_[sample]; });
  if (std::ranges::all_of(baseline_.front(), [](double score) { return std::isnan(score); }))
    fail("the metric '{}' has nothing to say of the float model on any sample. Give other data.",
         metric().name);
}

void Judge::extend(Tally& tally, size_t count, const Run& run) const {
  tally.resize(metrics_.size());
  for (size_t sample = tally.front().size(); sample < count; ++sample) {
    if (progress_) progress_("measuring", static_cast<int64_t>(sample), static_cast<int64_t>(count));
    const Metric::Outputs actual = run(sample);
    for (size_t i = 0; i < metrics_.size(); ++i)
      tally[i].push_back(metrics_[i].score(expected_[sample], actual, samples_[sample]));
  }
}

void Judge::extend(Tally& tally, size_t count, const Quantizers& rounded) const {
  Quantizers others = quantizers(model_);
  std::erase_if(
      others, [&](const auto& quantizer) { return std::ranges::find(rounded, quantizer) != rounded.end(); });
  const DisabledScope in_float(others);
  extend(tally, count, [&](size_t sample) { return model_.run(copy_of(samples_[sample])); });
}

Trial Judge::trial(const std::string& name, const Tally& tally) const {
  Trial result{.name = name, .samples = std::ssize(tally.front())};
  for (size_t i = 0; i < metrics_.size(); ++i)
    result.scores.push_back(score_of(metrics_[i], tally[i], baseline_[i]));
  result.sqnr_db = result.scores.back().value;
  result.scores.pop_back();
  return result;
}

Trial Judge::trial(const Part& part, const Tally& tally) const {
  Trial result = trial(part.name, tally);
  for (const auto& quantizer : part.quantizers) result.quantizers.push_back(quantizer->name());
  result.bytes = weight_bytes(model_, part.quantizers);
  return result;
}

Trial Judge::measure(const Part& part) const {
  Tally tally;
  extend(tally, samples_.size(), part.quantizers);
  return trial(part, tally);
}

Trial Judge::of_float() const { return trial(Part{"float32"}, baseline_); }

std::vector<Trial> Judge::rank(const std::vector<Part>& parts, size_t worst) const {
  constexpr size_t kGrowth = 4;
  std::vector<Tally> tallies(parts.size());
  std::vector<Trial> trials(parts.size());
  std::vector<size_t> running(parts.size());
  std::iota(running.begin(), running.end(), 0);
  // Twice as many as are sought go on to the middle round, so that chance in the first drops none of those.
  for (const auto& [divisor, kept] :
       {std::pair{kGrowth * kGrowth, 2 * worst}, {kGrowth, worst}, {size_t{1}, worst}}) {
    if (running.size() <= kept && divisor > 1) continue;
    for (const size_t i : running) {
      extend(tallies[i], (samples_.size() + divisor - 1) / divisor, parts[i].quantizers);
      trials[i] = trial(parts[i], tallies[i]);
    }
    std::ranges::stable_sort(running, [&](size_t a, size_t b) { return is_worse(trials[a], trials[b]); });
    running.resize(std::min(running.size(), kept));
  }
  return trials;
}

bool is_worse(const Trial& a, const Trial& b) {
  const auto badness = [](const Trial& trial) {
    const double loss = trial.scores.front().loss;
    return std::pair(std::isnan(loss) ? 0 : loss, std::isnan(trial.sqnr_db) ? 0 : -trial.sqnr_db);
  };
  return badness(a) > badness(b);
}

}  // namespace wrapq
