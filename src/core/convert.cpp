#include <ATen/TensorOperators.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <map>
#include <set>

#include "core/names.h"
#include "core/scale_search.h"
#include "core/stages.h"
#include "wrapq/core/pipeline.h"

namespace wrapq {
namespace {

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
    if (quantizer->has_data() || !quantizer->spec().is_calibrated()) {
      quantizer->freeze();
    } else {
      quantizer->enabled = false;
    }
  }
  return unreached;
}

/// The layers with quantizers that were never called, if the model can tell.
std::vector<Layer*> idle_layers(Model& model) {
  std::vector<Layer*> layers = model.layers();
  // A decoder calibrates without its head.
  if (model.is_sequential() || std::ranges::none_of(layers, &Layer::has_run)) return {};
  // A table that is kept only to be tied, as in T5, is in use through the others.
  std::set<const Quantizer*> in_use{nullptr};
  for (const Layer* layer : layers) {
    if (layer->has_run) in_use.insert(layer->weight_site.quantizer.get());
  }
  std::erase_if(layers,
                [&](const Layer* layer) { return in_use.contains(layer->weight_site.quantizer.get()); });
  return layers;
}

/// A layer whose weight the model only reads directly would keep codes that nothing uses.
void drop_bypassed_layers(Model& model) {
  for (Layer* layer : idle_layers(model)) {
    if (!layer->is_read_directly || !layer->weight_site.quantizer->aliases.empty()) continue;
    for (Site* site : {&layer->input_site, &layer->weight_site, &layer->output_site}) site->quantizer.reset();
  }
}

void round_gains(Model& model) {
  for (const Site* site : model.sites()) {
    if (site->constant == nullptr || !site->quantizer || site->quantizer->frozen()) continue;
    const Tensor gain = apply_transform(site->transform, site->constant->to(at::kFloat));
    site->quantizer->observe(gain);
    site->quantizer->freeze();
    site->quantizer->set_codes(site->quantizer->quantize(gain));
  }
}

/// Coarsens the scales that are too fine for an integer bias. The other channels keep the codes that steps
/// found.
void make_room_for_bias(Layer& layer) {
  constexpr double kLeastWidening = 1.5;
  Quantizer& quantizer = *layer.weight_site.quantizer;
  const Tensor values = quantizer.dequantized();
  const Scaling found = quantizer.scaling();
  quantizer.reset();
  layer.observe_weight(layer.float_weight().contiguous());
  quantizer.freeze();
  const Scaling roomy = quantizer.scaling();
  const Tensor kept = roomy.scale < found.scale * kLeastWidening;
  quantizer.set_scaling(
      {found.scale.where(kept, roomy.scale), found.zero_point.where(kept, roomy.zero_point)});
  layer.round_weight(values);
}

void round_weights(Model& model, const Progress& progress) {
  std::vector<Layer*> layers = model.layers();
  std::erase_if(layers, [](const Layer* layer) { return !layer->weight_site.quantizer; });
  std::multimap<const Quantizer*, Layer*> readers;
  for (Layer* layer : layers) readers.emplace(layer->weight_site.quantizer.get(), layer);
  int64_t done = 0;
  for (Layer* layer : layers) {
    Quantizer& quantizer = *layer->weight_site.quantizer;
    if (quantizer.has_codes()) quantizer.freeze();
    if (quantizer.has_codes() && layer->bias_overflows()) make_room_for_bias(*layer);
    if (quantizer.has_codes()) {
      if (readers.count(&quantizer) > 1) layer->mark_rounded();
    } else {
      // The kernels read half types too, and a large table would not fit in float32.
      const bool as_stored = layer->weight_site.role == Role::table && !layer->is_transformed();
      const Tensor values = (as_stored ? layer->weight : layer->float_weight()).contiguous();
      // A tied weight must suit every layer that reads it.
      const auto [first, last] = readers.equal_range(&quantizer);
      for (auto reader = first; reader != last; ++reader) reader->second->observe_weight(values);
      if (quantizer.spec().searched && values.dim() == 2)
        quantizer.set_scaling(searched_scaling(values, quantizer.spec(), layer->target->negative_scales));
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

std::vector<StepNote> step_notes(Model& model) {
  return model.preparation() ? model.preparation()->notes : std::vector<StepNote>();
}

void convert(Model& model, const Progress& progress) {
  Preparation& preparation = open_preparation(model, "convert");
  // A later backward pass needs the scales, and refuses inference tensors.
  const c10::InferenceMode ordinary_tensors(false);
  const c10::NoGradGuard no_gradients;
  if (has_steps_to_run(model) && !preparation.recipe.optional_steps) {
    fail(
        "convert: the recipe's steps have not run, since the model has seen no calibration data through "
        "calibrate. Call calibrate first, or prepare with steps=[].");
  }
  const auto all = quantizers(model);
  if (needs_data(model) &&
      std::none_of(all.begin(), all.end(), [](const auto& q) { return q->has_data(); })) {
    fail(
        "convert: the model has seen no calibration data, or only padding, and its activations need ranges. "
        "Call calibrate first.");
  }
  for (const auto& quantizer : all) quantizer->check_finite();
  drop_bypassed_layers(model);
  std::vector<std::string> unreached = freeze_activations(model);
  for (const Layer* layer : model.layers()) {
    const bool was_missed = std::ranges::any_of(preparation.notes, [&](const StepNote& note) {
      return note.step == kUnreachedNote && note.place == layer->name;
    });
    const bool is_rounded = layer->weight_site.quantizer || layer->input_site.quantizer;
    if (was_missed && is_rounded && std::ranges::count(unreached, layer->name) == 0)
      unreached.push_back(layer->name);
  }
  for (const Layer* layer : idle_layers(model)) {
    if (std::ranges::count(unreached, layer->name) == 0) unreached.push_back(layer->name);
  }
  round_gains(model);
  round_weights(model, progress);
  preparation.converted = true;
  if (!unreached.empty()) {
    TORCH_WARN(
        "convert: no calibration batch reached these layers, so their weights are rounded plainly and their "
        "activations stay in float: ",
        some_names(unreached));
  }
}

}  // namespace wrapq
