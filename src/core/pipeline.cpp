#include "wrapq/core/pipeline.h"

#include <c10/core/GradMode.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <map>
#include <set>

#include "core/names.h"

namespace wrapq {
namespace {

Preparation& open_preparation(Model& model, std::string_view verb) {
  const auto preparation = model.preparation();
  if (!preparation) fail("{}: the model is not prepared. Call prepare first.", verb);
  if (preparation->converted)
    fail("{}: the model is already converted. Prepare the float model again.", verb);
  return *preparation;
}

std::vector<Site*> observing_sites(Model& model) {
  std::vector<Site*> sites = model.sites();
  std::erase_if(sites, [](const Site* site) { return site->is_constant() || !site->observes(); });
  return sites;
}

void observe_batches(Model& model, const BatchSource& data, int64_t total, const Progress& progress) {
  const std::vector<Site*> sites = observing_sites(model);
  int64_t count = 0;
  while (const std::optional<Batch> batch = data()) {
    try {
      model.observe(*batch);
      for (const Site* site : sites) site->quantizer->check_finite();
    } catch (const Error& error) {
      fail("calibrate: batch {}: {}", count, error.what());
    }
    ++count;
    if (progress) progress("calibrating", count, total);
  }
  if (count == 0) fail("calibrate: the data holds no batch. A generator can be read only once.");
}

/// Disables the quantizers that saw nothing, and returns the names of their modules.
std::vector<std::string> freeze_activations(Model& model) {
  std::vector<std::string> unreached;
  for (const Site* site : observing_sites(model)) {
    if (site->quantizer->has_data()) continue;
    const std::string module = parent_name(site->name);
    if (unreached.empty() || unreached.back() != module) unreached.push_back(module);
  }
  for (const Site* site : model.sites()) {
    Quantizer* quantizer = site->quantizer.get();
    if (quantizer == nullptr || quantizer->frozen() || site->is_constant()) continue;
    if (quantizer->has_data() || quantizer->spec().dynamic) {
      quantizer->freeze();
    } else {
      quantizer->enabled = false;
    }
  }
  return unreached;
}

void round_gains(Model& model) {
  for (const Site* site : model.sites()) {
    if (site->constant == nullptr || !site->quantizer || site->quantizer->frozen()) continue;
    site->quantizer->observe(*site->constant);
    site->quantizer->freeze();
    site->quantizer->set_codes(site->quantizer->quantize(*site->constant));
  }
}

void round_weights(Model& model, const Progress& progress) {
  std::vector<Layer*> layers = model.layers();
  std::erase_if(layers, [](const Layer* layer) { return !layer->weight_site.quantizer; });
  std::multimap<const Quantizer*, Layer*> readers;
  for (Layer* layer : layers) readers.emplace(layer->weight_site.quantizer.get(), layer);
  int64_t done = 0;
  for (Layer* layer : layers) {
    Quantizer& quantizer = *layer->weight_site.quantizer;
    if (quantizer.has_codes()) {
      layer->mark_rounded();
    } else {
      // A tied weight must suit every layer that reads it.
      const Tensor values = layer->float_weight();
      const auto [first, last] = readers.equal_range(&quantizer);
      for (auto reader = first; reader != last; ++reader) reader->second->observe_weight(values);
      quantizer.freeze();
      layer->round_weight(values);
    }
    if (progress) progress("rounding weights", ++done, std::ssize(layers));
  }
}

}  // namespace

std::vector<std::shared_ptr<Quantizer>> quantizers(Model& model) {
  std::set<const Quantizer*> seen;
  std::vector<std::shared_ptr<Quantizer>> result;
  for (const Site* site : model.sites()) {
    if (site->quantizer && seen.insert(site->quantizer.get()).second) result.push_back(site->quantizer);
  }
  return result;
}

bool needs_data(Model& model) { return !observing_sites(model).empty(); }

void calibrate(Model& model, const BatchSource& data, const Progress& progress) {
  open_preparation(model, "calibrate");
  if (!needs_data(model)) return;
  const c10::NoGradGuard no_gradients;
  if (data) return observe_batches(model, data, 0, progress);
  const std::vector<Batch> sampled = model.sample_data(progress);
  if (sampled.empty())
    fail("calibrate: no data was given, and only a language model with a head can make its own.");
  observe_batches(model, batch_source(sampled), std::ssize(sampled), progress);
}

void convert(Model& model, const Progress& progress) {
  Preparation& preparation = open_preparation(model, "convert");
  const c10::NoGradGuard no_gradients;
  const auto all = quantizers(model);
  if (needs_data(model) &&
      std::none_of(all.begin(), all.end(), [](const auto& q) { return q->has_data(); })) {
    fail(
        "convert: the model has seen no calibration data, and its activations need ranges. Call calibrate "
        "first.");
  }
  for (const auto& quantizer : all) quantizer->check_finite();
  const std::vector<std::string> unreached = freeze_activations(model);
  round_gains(model);
  round_weights(model, progress);
  preparation.converted = true;
  if (!unreached.empty()) {
    TORCH_WARN("convert: no calibration batch reached these layers, so their activations stay in float: ",
               some_names(unreached));
  }
}

}  // namespace wrapq
