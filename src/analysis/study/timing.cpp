#include "analysis/study/timing.h"

#ifdef WRAPQ_WITH_ONNX
#include <ATen/ops/ones_like.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/tempfile.h>

#include <algorithm>
#include <chrono>
#include <map>

#include "analysis/study/judge.h"
#include "wrapq/core/error.h"
#include "wrapq/onnx/export.h"
#include "wrapq/onnx/model.h"
#include "wrapq/wrappers/text/text_model.h"

namespace wrapq {
namespace {

namespace fs = std::filesystem;

/// The form that ONNX Runtime would run in float, or empty.
std::string form_without_kernel(Model& model) {
  const std::string& target = model.preparation()->recipe.target;
  for (const Layer* layer : model.layers()) {
    if (!layer->weight_site.rounds() || layer->kind == Layer::Kind::embedding) continue;
    if (!layer->target->requantizes) return "files for " + target;
    const Format weights = Format::named(layer->weight_site.quantizer->spec().format);
    const bool has_kernel =
        layer->has_integer_operands() || layer->has_dynamic_operands() ||
        (!layer->input_site.rounds() && (weights.is_integer() || layer->target->packs_weights));
    if (has_kernel) continue;
    const std::string inputs =
        layer->input_site.rounds() ? layer->input_site.quantizer->spec().format : "float";
    return fmt::format("{} weights on {} inputs", weights.name(), inputs);
  }
  return "";
}

Recipe without_rounding(const Recipe& recipe) {
  Recipe plain("w8a8", recipe.target);
  plain.weights = plain.tables = plain.inputs = std::nullopt;
  plain.steps.clear();
  return plain;
}

/// A candidate as the file that would ship, and a batch for it.
struct Deployed {
  Deployed(const Subject& subject, const Subject::Candidate& candidate, const fs::path& path) {
    const bool is_text = dynamic_cast<DecoderModel*>(candidate.model.get()) != nullptr;
    batch = samples_in(*candidate.model, {candidate.data.front()}).front();
    if (is_text && !batch.kwargs.contains("input_ids"))
      fail("only token ids can be given to a text model's file.");
    if (is_text) {
      batch.kwargs["attention_mask"] = at::ones_like(batch.kwargs["input_ids"]);
      export_onnx(*candidate.model, path, {.length = batch.kwargs["input_ids"].size(1)});
    } else if (candidate.write) {
      candidate.write(path);
    } else {
      export_onnx(*candidate.model, path, {.example = batch});
    }
    file = std::make_unique<OnnxModel>(path, subject.runtime);
  }

  std::unique_ptr<OnnxModel> file;
  Batch batch;
};

/// Each round gives every file a turn, so a machine whose speed drifts slows all alike.
void time_in_turns(const std::vector<std::pair<const Deployed*, Trial*>>& entrants,
                   const Progress& progress) {
  using Clock = std::chrono::steady_clock;
  constexpr int kWarmUps = 2;
  constexpr int kFewestRounds = 5;
  constexpr int kMostRounds = 21;
  const auto deadline = Clock::now() + std::chrono::seconds(10);
  std::vector<std::vector<double>> times(entrants.size());
  for (int round = -kWarmUps; round < kMostRounds && (round < kFewestRounds || Clock::now() < deadline);
       ++round) {
    for (size_t i = 0; i < entrants.size(); ++i) {
      const auto start = Clock::now();
      entrants[i].first->file->forward(entrants[i].first->batch);
      if (round >= 0)
        times[i].push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
    }
    if (progress) progress("timing", round + kWarmUps + 1, kMostRounds + kWarmUps);
  }
  for (size_t i = 0; i < entrants.size(); ++i) {
    std::ranges::sort(times[i]);
    entrants[i].second->milliseconds = times[i][times[i].size() / 2];
  }
}

void share_out_time(const Deployed& plain, Model& model, const std::vector<Part>& parts, Study& study) {
  std::map<std::string, const Layer*> layers;
  for (const Layer* layer : model.layers()) layers[layer->name] = layer;
  const auto times = plain.file->profile(plain.batch);
  double total = 0;
  for (const auto& time : times) total += time.kernel.milliseconds;
  if (total <= 0) {
    study.not_measured.emplace_back("Where the time goes: the runtime gave no profile.");
    return;
  }
  std::map<std::string, double> by_op;
  double quantized = 0;
  for (Trial& part : study.parts) part.time_share = 0;
  for (const auto& time : times) {
    const double share = time.kernel.milliseconds / total;
    by_op[time.kernel.op_type] += share;
    const auto found = layers.find(time.layer);
    if (found == layers.end()) continue;
    const auto& weight = found->second->weight_site.quantizer;
    if (time.is_layer && weight) quantized += share;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (std::ranges::find(parts[i].quantizers, weight) != parts[i].quantizers.end())
        study.parts[i].time_share += share;
    }
  }
  study.time_by_op.assign(by_op.begin(), by_op.end());
  std::ranges::stable_sort(study.time_by_op, std::greater(), [](const auto& entry) { return entry.second; });
  study.most_speedup = 1 / std::max(1 - quantized, 0.0);
}

}  // namespace

bool is_file(Model& model) { return dynamic_cast<OnnxModel*>(&model) != nullptr; }

void measure_time(const Subject& subject, const Subject::Candidate& everything,
                  const Subject::Candidate* neutral, const std::vector<Part>& parts, Study& study,
                  const Progress& progress) {
  if (!subject.runtime) {
    study.not_measured.emplace_back("Speed: no runtime was given.");
    return;
  }
  const c10::TempDir folder = c10::make_tempdir("wrapq-");
  const auto clear = c10::make_scope_exit([&] {
    for (std::error_code ignored; const auto& file : fs::directory_iterator(folder.name, ignored))
      fs::remove(file, ignored);
  });
  try {
    const Recipe& recipe = everything.model->preparation()->recipe;
    const Deployed plain(subject, subject.quantize(without_rounding(recipe)),
                         fs::path(folder.name) / "float.onnx");
    share_out_time(plain, *everything.model, parts, study);
    if (const std::string form = form_without_kernel(*everything.model); !form.empty()) {
      study.not_measured.push_back(fmt::format("Speed: the runtime at hand has no kernel for {}.", form));
      return;
    }
    const Deployed all(subject, everything, fs::path(folder.name) / "everything.onnx");
    std::vector<std::pair<const Deployed*, Trial*>> entrants{{&plain, &study.float32},
                                                             {&all, &study.everything}};
    std::optional<Deployed> some;
    if (neutral != nullptr && study.neutral)
      entrants.emplace_back(&some.emplace(subject, *neutral, fs::path(folder.name) / "neutral.onnx"),
                            &*study.neutral);
    time_in_turns(entrants, progress);
  } catch (const Error& error) {
    study.not_measured.push_back(fmt::format("Speed: {}", error.what()));
  }
}

}  // namespace wrapq
#else
namespace wrapq {

bool is_file(Model& /*model*/) { return false; }

void measure_time(const Subject& /*subject*/, const Subject::Candidate& /*everything*/,
                  const Subject::Candidate* /*neutral*/, const std::vector<Part>& /*parts*/, Study& study,
                  const Progress& /*progress*/) {
  study.not_measured.emplace_back("Speed: this build has no ONNX.");
}

}  // namespace wrapq
#endif
