// A backward pass through a text model that holds one layer's weights and activations at a time.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/cat.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "core/stand_ins.h"
#include "wrappers/text/calibrating.h"
#include "wrapq/core/gemm.h"
#include "wrapq/core/pipeline.h"

namespace wrapq {
namespace {

/// Samples go through together, which spares making the weights again, while their streams fit in this.
constexpr int64_t kTrailBytes = int64_t{1} << 30;
constexpr int64_t kLogitRows = 256;

Group weighted_layers(QuantDecoderLayer& layer) {
  Group all;
  for (const auto& module : layer->modules(/*include_self=*/false)) {
    if (auto* weighted = module->as<WeightedWrapper>()) all.layers.push_back(weighted->layer());
  }
  return all;
}

/// Gives each row a bias of its own in the stand-ins, whose gradient is therefore the output's.
std::vector<Tensor> give_rows_biases(const Group& group, int64_t rows) {
  std::vector<Tensor> biases;
  for (Layer* layer : group.layers) {
    auto& [weight, bias] = layer->stand_in.value();
    const Tensor shared = bias.defined() ? bias : weight.new_zeros({weight.size(0)});
    biases.push_back(bias = shared.expand({rows, -1}).detach().requires_grad_());
  }
  return biases;
}

struct Trail {
  size_t sample;
  TextStream text;
  /// What went into each layer that the gradient has not yet passed.
  std::vector<Tensor> entries;
  Tensor gradient;
};

void run_layer(QuantTextModelImpl& model, int64_t index, TextStream& text) {
  text.hidden = model.layers[index]->decode(text.hidden, text.rope, model.mask_for(index, text), nullptr);
  text.masks.clear();
  model.add_visual_features(index, text);
}

/// The gradient of the cross-entropy with tokens that the model itself draws. No label of the data's is read,
/// so its covariance is the curvature of the divergence from the float model.
Tensor final_gradient(QuantTextModelImpl& model, TextStream& text, const Tensor& head, uint64_t seed) {
  const c10::AutoGradMode recording(true);
  text.hidden.requires_grad_();
  const Tensor last = model.end(text);
  at::Generator random = at::detail::createCPUGenerator(seed);
  std::vector<Tensor> parts;
  for (const Tensor& rows : last.detach().flatten(0, 1).split(kLogitRows)) {
    const Tensor logits = fast_linear(rows, head);
    parts.push_back(logits.softmax(-1).mm(head) -
                    head.index_select(0, draw_tokens(logits, random).flatten()));
  }
  return torch::autograd::grad({last}, {text.hidden}, {at::cat(parts).view_as(last)}).front();
}

void pass_back(QuantTextModelImpl& model, int64_t index, const Group& group, Trail& trail,
               const GradientSink& sink) {
  std::vector<Tensor> gradients = give_rows_biases(group, trail.gradient.size(1));
  {
    const c10::AutoGradMode recording(true);
    gradients.push_back(trail.text.hidden = trail.entries.back().requires_grad_());
    trail.entries.pop_back();
    run_layer(model, index, trail.text);
    gradients = torch::autograd::grad({std::exchange(trail.text.hidden, {})}, gradients, {trail.gradient});
  }
  trail.gradient = gradients.back();
  for (size_t i = 0; i < group.layers.size(); ++i) sink(trail.sample, *group.layers[i], gradients[i]);
}

}  // namespace

void DecoderModel::send_gradients(const std::vector<Batch>& samples, at::Device device,
                                  const GradientSink& sink, const Progress& progress) {
  if (!has_gradients()) fail("a text model without a head has no predictions to take gradients of.");
  const DisabledScope unobserved(quantizers(*this));
  const int64_t depth = model_->config().layers;
  const Tensor head = model_->lm_head->weight().detach().to(device, at::kFloat);
  int64_t done = 0;
  const auto count = [&] {
    if (progress) progress("finding gradients", ++done, 2 * depth * std::ssize(samples));
  };
  for (size_t next = 0; next < samples.size();) {
    std::vector<Trail> trails;
    for (int64_t bytes = 0; next < samples.size() && bytes < kTrailBytes; ++next) {
      trails.push_back({next, begin_in_float(*model_, TextInputs::from_batch(samples[next]), device)});
      bytes += depth * static_cast<int64_t>(trails.back().text.hidden.nbytes());
    }
    for (int64_t index = 0; index < depth; ++index) {
      StandIns stand_ins;
      stand_ins.enter(weighted_layers(model_->layers[index]), device);
      for (Trail& trail : trails) {
        trail.entries.push_back(trail.text.hidden);
        run_layer(*model_, index, trail.text);
        count();
      }
    }
    for (Trail& trail : trails) trail.gradient = final_gradient(*model_, trail.text, head, trail.sample);
    for (int64_t index = depth - 1; index >= 0; --index) {
      const Group group = weighted_layers(model_->layers[index]);
      StandIns stand_ins;
      stand_ins.enter(group, device);
      for (Trail& trail : trails) {
        stand_ins.choose(/*rounded=*/false);
        pass_back(*model_, index, group, trail, sink);
        count();
      }
    }
  }
}

}  // namespace wrapq
