#include "wrapq/core/training.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "wrapq/core/error.h"

namespace wrapq {
namespace {

std::vector<Layer*> rounded_layers(Model& model) {
  std::vector<Layer*> layers = model.layers();
  std::erase_if(layers, [](const Layer* layer) {
    return !layer->weight_site.quantizer || !layer->weight_site.quantizer->frozen();
  });
  return layers;
}

/// Steps such as GPTQ choose other codes than the nearest. This moves the weight to those.
Tensor offset_to_codes(const Layer& layer) {
  const Quantizer& quantizer = *layer.weight_site.quantizer;
  const Tensor weight = layer.float_weight();
  const Tensor chosen = quantizer.dequantized().to(weight.device());
  const Tensor is_nearest = chosen == fake_quantize(weight, quantizer.spec(), quantizer.scaling());
  return is_nearest.all().item<bool>() ? Tensor() : (chosen - weight).masked_fill_(is_nearest, 0);
}

bool has_free_scale(const Quantizer& quantizer) {
  const Spec& spec = quantizer.spec();
  return quantizer.scale().defined() && !spec.power_of_two && !spec.float16_scale && !spec.fp8_scale;
}

}  // namespace

std::vector<Tensor> begin_training(Model& model, bool learn_scales) {
  const auto preparation = model.preparation();
  if (!preparation || !preparation->converted)
    fail(
        "begin_training: the model is not converted, so it has no scales to start from. Call convert first.");
  if (preparation->training) fail("begin_training: the model is in training already.");
  const std::vector<Layer*> layers = model.layers();
  for (const Layer* layer : layers) {
    if (layer->weight_is_fixed) fail("begin_training: the weight of '{}' cannot be trained.", layer->name);
  }
  const c10::InferenceMode ordinary_tensors(false);
  const c10::NoGradGuard no_gradients;
  for (Layer* layer : rounded_layers(model)) {
    layer->refresh_codes();
    layer->training_offset = offset_to_codes(*layer);
  }
  const at::Device device = layers.empty() ? at::kCPU : layers.front()->weight.device();
  std::vector<Tensor> gains;
  for (const Site* site : model.sites()) {
    Quantizer* quantizer = site->quantizer.get();
    // A norm's gain is rounded on each call anyway, and is too small to need more.
    if (quantizer == nullptr || !quantizer->frozen() || quantizer->training || site->role == Role::gain)
      continue;
    quantizer->training = true;
    if (!learn_scales || !has_free_scale(*quantizer)) continue;
    quantizer->log_gain = at::zeros(quantizer->scale().sizes(), at::device(device).dtype(at::kFloat));
    gains.push_back(quantizer->log_gain.requires_grad_());
  }
  preparation->training = true;
  return gains;
}

void end_training(Model& model) {
  const auto preparation = model.preparation();
  if (!preparation || !preparation->training)
    fail("end_training: the model is not in training. Call begin_training first.");
  const c10::InferenceMode ordinary_tensors(false);
  const c10::NoGradGuard no_gradients;
  for (const Site* site : model.sites()) {
    if (!site->quantizer || !site->quantizer->log_gain.defined()) continue;
    const Tensor scale = site->quantizer->live_scaling().scale;
    if (!scale.isfinite().logical_and(scale != 0).all().item<bool>())
      fail("end_training: the scale of '{}' has diverged. Train with a lower learning rate.", site->name);
  }
  for (const Layer* layer : rounded_layers(model)) {
    if (!layer->weight.isfinite().all().item<bool>())
      fail("end_training: the weight of '{}' has diverged. Train with a lower learning rate.", layer->name);
  }
  for (const Site* site : model.sites()) {
    Quantizer* quantizer = site->quantizer.get();
    if (quantizer == nullptr || !std::exchange(quantizer->training, false) || !quantizer->log_gain.defined())
      continue;
    const Tensor scale = quantizer->live_scaling().scale.cpu();
    const bool in_groups = quantizer->spec().granularity == Granularity::group;
    quantizer->log_gain = Tensor();
    quantizer->set_scaling({in_groups ? storable_group_scale(scale) : scale, quantizer->zero_point()});
  }
  for (Layer* layer : rounded_layers(model)) {
    layer->round_changed_weight();
    layer->training_offset = Tensor();
  }
  preparation->training = false;
}

}  // namespace wrapq
