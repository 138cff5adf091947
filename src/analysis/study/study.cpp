#include "wrapq/analysis/study.h"

#include <c10/core/GradMode.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "analysis/study/probes.h"
#include "analysis/study/timing.h"
#include "core/patterns.h"
#include "wrapq/core/error.h"
#include "wrapq/core/pipeline.h"

namespace wrapq {
namespace {

/// With more parts than twice this, only this many are measured on all the data.
constexpr size_t kPartsConfirmed = 16;

double loss_of(const Trial& trial) {
  const double loss = trial.scores.front().loss;
  return std::isnan(loss) ? 0 : std::max(loss, 0.0);
}

/// Another model's outputs, on the same samples.
Trial measure_candidate(const Judge& judge, const Subject::Candidate& candidate, const std::string& name) {
  const std::vector<Batch> samples = samples_in(*candidate.model, candidate.data);
  Tally tally;
  judge.extend(tally, samples.size(),
               [&](size_t sample) { return candidate.model->run(copy_of(samples[sample])); });
  Trial trial = judge.trial(name, tally);
  const Part whole = whole_of(*candidate.model, name);
  for (const auto& quantizer : whole.quantizers) trial.quantizers.push_back(quantizer->name());
  trial.bytes = weight_bytes(*candidate.model, whole.quantizers);
  return trial;
}

Trial measure_floor(const Subject& subject, Model& model, const Judge& judge) {
  Trial floor;
  if (is_file(model)) {
    floor = measure_candidate(judge, subject.quantize(Recipe("fp16")), "float16");
  } else {
    Tally tally;
    judge.extend(tally, judge.samples().size(),
                 [&](size_t sample) { return run_in_float16(model, judge.samples()[sample]); });
    floor = judge.trial("float16", tally);
  }
  std::set<const void*> seen;
  floor.bytes = 0;
  for (const Layer* layer : model.layers())
    floor.bytes += seen.insert(layer->weight.unsafeGetTensorImpl()).second ? 2 * layer->weight.numel() : 0;
  return floor;
}

/// Takes parts by how little they lose for the bytes that they save, while their losses together stay in
/// bounds.
void choose_neutral_parts(Study& study) {
  std::vector<Trial*> order;
  for (Trial& part : study.parts) order.push_back(&part);
  // The noise breaks ties between parts that lose nothing, as they often do under a count of agreements.
  std::ranges::stable_sort(order, {}, [&](const Trial* part) {
    const double saved = std::max<double>(static_cast<double>(study.float32.bytes - part->bytes), 1);
    return std::pair(loss_of(*part) / saved,
                     std::isnan(part->sqnr_db) ? 0 : std::pow(10, -part->sqnr_db / 10) / saved);
  });
  Study::CurvePoint point{"", study.float32.bytes, 0};
  double spent = 0;
  for (Trial* part : order) {
    point = {part->name, point.bytes - (study.float32.bytes - part->bytes), point.loss + loss_of(*part)};
    study.curve.push_back(point);
    part->is_neutral = spent + loss_of(*part) <= study.max_loss;
    if (part->is_neutral) spent += loss_of(*part);
  }
}

/// Skips what no neutral part holds: by a part's pattern where that is all of it, and else by name.
Recipe neutral_recipe(Model& model, const std::vector<Part>& parts, const Study& study) {
  Recipe recipe = model.preparation()->recipe;
  std::set<std::shared_ptr<Quantizer>> kept;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (study.parts[i].is_neutral) kept.insert(parts[i].quantizers.begin(), parts[i].quantizers.end());
  }
  std::set<std::shared_ptr<Quantizer>> settled = kept;
  for (const Part& part : parts) {
    if (std::ranges::any_of(part.quantizers, [&](const auto& quantizer) { return kept.contains(quantizer); }))
      continue;
    recipe.skip.push_back(part.pattern);
    settled.insert(part.quantizers.begin(), part.quantizers.end());
  }
  for (const auto& quantizer : quantizers(model)) {
    if (!settled.contains(quantizer)) recipe.skip.push_back(pattern_for_name(quantizer->name()));
  }
  return recipe;
}

class Decision {
 public:
  Decision(Study& study, const StudyOptions& options) : study_(study), options_(options) {}

  void make() {
    const auto spoilt =
        std::ranges::find_if(study_.probes, [](const auto& probe) { return probe.non_finite > 0; });
    const Trial& all = study_.everything;
    if (spoilt != study_.probes.end())
      return say("do not ship", fmt::format("It gives NaN or infinity on {}.", spoilt->input));
    if (keeps_quality(all) && gains(all)) return say("ship", "Quantized whole, " + account(all));
    if (study_.neutral && keeps_quality(*study_.neutral) && gains(*study_.neutral)) {
      std::vector<std::string> names;
      for (const Trial& part : study_.parts) {
        if (part.is_neutral) names.push_back(part.name);
      }
      return say("ship parts", fmt::format("Quantized whole, {} With only {}, {}", account(all),
                                           fmt::join(names, ", "), account(*study_.neutral)));
    }
    const auto is_open = [&](const Trial& trial) {
      const Score& score = trial.scores.front();
      return gains(trial) && !(score.loss - score.margin > study_.max_loss);
    };
    const std::string both =
        "Quantized whole, " + account(all) +
        (study_.neutral ? " With only the neutral parts, " + account(*study_.neutral) : "");
    if (is_open(all) || (study_.neutral && is_open(*study_.neutral)))
      return say("undecided", both + " More data would tell.");
    say("do not ship", both);
  }

 private:
  void say(const char* verdict, std::string reason) {
    study_.verdict = verdict;
    study_.reason = std::move(reason);
  }

  bool keeps_quality(const Trial& trial) const {
    return trial.scores.front().loss + trial.scores.front().margin <= study_.max_loss;
  }

  double speedup(const Trial& trial) const { return study_.float32.milliseconds / trial.milliseconds; }
  double size(const Trial& trial) const {
    return static_cast<double>(trial.bytes) / static_cast<double>(study_.float32.bytes);
  }

  /// A speed that was not measured is not held against it.
  bool gains(const Trial& trial) const {
    if (options_.max_size > 0) return size(trial) <= options_.max_size;
    return !(speedup(trial) < options_.least_speedup);
  }

  std::string account(const Trial& trial) const {
    const Score& score = trial.scores.front();
    const std::string speed =
        std::isnan(speedup(trial)) ? "" : fmt::format(" and {:.2f}x the speed", speedup(trial));
    return fmt::format("it loses {:.2g} ± {:.2g} in {} where {:.2g} is allowed, at {:.0f}% of the size{}.",
                       score.loss, score.margin, score.metric, study_.max_loss, 100 * size(trial), speed);
  }

  Study& study_;
  const StudyOptions& options_;
};

}  // namespace

Subject subject_of(std::function<std::shared_ptr<Model>()> make, std::vector<Batch> calibration,
                   std::vector<Batch> data, std::shared_ptr<Runtime> runtime) {
  auto quantize = [make = std::move(make), calibration = std::move(calibration),
                   data = std::move(data)](const Recipe& recipe) {
    std::shared_ptr<Model> model = make();
    prepare(*model, recipe);
    calibrate(*model, calibration.empty() ? BatchSource() : batch_source(calibration));
    convert(*model);
    return Subject::Candidate{std::move(model), data};
  };
  return {std::move(quantize), std::move(runtime)};
}

std::vector<Trial> sensitivity(Model& model, const std::vector<Batch>& data, const StudyOptions& options,
                               int64_t worst) {
  if (!model.preparation() || !model.preparation()->converted)
    fail("sensitivity: the model is not converted. Call convert first.");
  const c10::NoGradGuard no_gradients;
  const std::vector<Part> parts = parts_for(model, options);
  const Judge judge(model, samples_in(model, data), options.metrics, options.progress);
  std::vector<Trial> trials = judge.rank(parts, worst > 0 ? static_cast<size_t>(worst) : parts.size());
  std::ranges::stable_sort(trials, [](const Trial& a, const Trial& b) {
    return a.samples != b.samples ? a.samples > b.samples : is_worse(a, b);
  });
  return trials;
}

Study study(const Subject& subject, const Recipe& recipe, const StudyOptions& options) {
  if (options.max_loss && !(*options.max_loss >= 0))
    fail("study: max_loss is at least 0, not {}.", *options.max_loss);
  const Subject::Candidate candidate = subject.quantize(recipe);
  Model& model = *candidate.model;
  const c10::NoGradGuard no_gradients;
  const std::vector<Part> parts = parts_for(model, options);
  const Judge judge(model, samples_in(model, candidate.data), options.metrics, options.progress);
  const Batch& first = judge.samples().front();

  Study result{.max_loss = options.max_loss.value_or(judge.metric().tolerance), .recipe = recipe};
  result.float32 = judge.of_float();
  result.everything = judge.measure(whole_of(model, "everything"));
  result.probes = probe(model, judge);
  result.comparison = compare(judge.expected(0).at(0), model.run(copy_of(first)).at(0));
  result.tensors = record_tensors(model, first, parts);
  result.float16 = measure_floor(subject, model, judge);
  result.parts = judge.rank(parts, parts.size() > 2 * kPartsConfirmed ? kPartsConfirmed : parts.size());
  if (judge.samples().size() < 2)
    result.not_measured.emplace_back("Intervals: they need more than one sample.");
  if (result.probes.size() < 4)
    result.not_measured.emplace_back("All-white and all-black inputs: the model takes no floats.");

  choose_neutral_parts(result);
  const auto neutral_count = static_cast<size_t>(std::ranges::count_if(result.parts, &Trial::is_neutral));
  const bool passes_whole =
      result.everything.scores.front().loss + result.everything.scores.front().margin <= result.max_loss;
  std::optional<Subject::Candidate> neutral;
  if (!passes_whole && neutral_count > 0 && neutral_count < parts.size()) {
    neutral = subject.quantize(neutral_recipe(model, parts, result));
    result.neutral = measure_candidate(judge, *neutral, "neutral parts");
  }
  measure_time(subject, candidate, neutral ? &*neutral : nullptr, parts, result, options.progress);
  Decision(result, options).make();
  if (neutral && result.verdict == "ship parts") result.recipe = neutral->model->preparation()->recipe;
  return result;
}

}  // namespace wrapq
