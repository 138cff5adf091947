#include "wrapq/core/structure.h"

#include <ATen/TensorOperators.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "wrapq/core/error.h"

namespace wrapq {
namespace {

void adopt_quantizer(Site& site, const Site& owner) {
  if (!site.quantizer || site.quantizer == owner.quantizer) return;
  site.quantizer = owner.quantizer;
  site.quantizer->aliases.push_back(site.name);
}

/// The site whose spec an override chose, or null.
const Site* overridden_input(const std::vector<Layer*>& readers) {
  const Site* decider = nullptr;
  for (const Layer* reader : readers) {
    const Site& site = reader->input_site;
    if (!site.overridden || !site.quantizer) continue;
    if (decider != nullptr && decider->quantizer->spec() != site.quantizer->spec()) {
      fail("'{}' and '{}' read one tensor and so are one quantizer, and their overrides conflict on it.",
           decider->name, site.name);
    }
    decider = &site;
  }
  return decider;
}

}  // namespace

void merge_inputs(const std::vector<Layer*>& readers) {
  if (readers.empty()) return;
  // A layer that is skipped whole reads the float tensor, and has no say.
  std::vector<Layer*> rounding = readers;
  std::erase_if(rounding,
                [](const Layer* layer) { return layer->input_site.skipped && layer->weight_site.skipped; });
  const bool stays_float =
      std::ranges::any_of(rounding, [](const Layer* layer) { return layer->input_site.skipped; });
  const Site* decider = stays_float ? nullptr : overridden_input(rounding);
  for (Layer* layer : rounding) {
    auto& quantizer = layer->input_site.quantizer;
    if (stays_float) quantizer.reset();
    if (decider != nullptr && quantizer && !layer->input_site.overridden)
      quantizer->set_spec(decider->quantizer->spec());
  }
  std::erase_if(rounding, [](const Layer* layer) { return !layer->input_site.quantizer; });
  for (const Layer* layer : rounding) {
    // Quantizers that were set apart by hand stay apart, and then their layers are no group.
    const Quantizer& own = *layer->input_site.quantizer;
    const Quantizer& first = *rounding.front()->input_site.quantizer;
    if (own.spec() != first.spec() || own.enabled != first.enabled) return;
  }
  for (Layer* layer : rounding) adopt_quantizer(layer->input_site, rounding.front()->input_site);
  for (Layer* layer : readers) {
    if (layer != readers.front()) layer->input_site.leader = &readers.front()->input_site;
  }
}

void merge_output(Layer& writer, Layer& reader) {
  const auto& own = writer.output_site.quantizer;
  const auto& next = reader.input_site.quantizer;
  if (own && next && !writer.output_site.overridden && own->spec() == next->spec() &&
      own->enabled == next->enabled && own->spec().granularity == Granularity::tensor) {
    adopt_quantizer(writer.output_site, reader.input_site);
  }
}

void fold_batch_norm(Layer& layer, const BatchNormTerms& norm) {
  const bool is_rounded = layer.weight_site.quantizer && layer.weight_site.quantizer->has_codes();
  if (is_rounded || layer.is_transformed() || layer.kind == Layer::Kind::embedding) {
    fail("fold_batch_norm: '{}' must be a Linear or a convolution that no step or other norm has changed.",
         layer.name);
  }
  // A later backward pass needs the terms, and refuses inference tensors.
  const c10::InferenceMode ordinary_tensors(false);
  const int64_t outputs = layer.weight.size(layer.weight_site.channel_axis);
  const auto term = [&](const Tensor& values) {
    if (!values.defined() || values.sizes() != at::IntArrayRef{outputs})
      fail("fold_batch_norm: '{}' needs statistics for the {} outputs of '{}'.", norm.name, outputs,
           layer.name);
    return values.detach().to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  };
  const Tensor deviation = (term(norm.variance) + norm.epsilon).sqrt();
  // A gain of zero gives an infinite divisor, and so the zeros that it should.
  Transform ops{{ChannelOp::Kind::subtract, term(norm.mean)},
                {ChannelOp::Kind::divide, norm.gain.defined() ? deviation / term(norm.gain) : deviation}};
  if (norm.shift.defined()) ops.push_back({ChannelOp::Kind::subtract, -term(norm.shift)});
  layer.output_transform = std::move(ops);
  layer.folded_norm = norm.name.empty() ? "a batch norm" : norm.name;
  if (layer.output_site.quantizer) layer.output_site.quantizer->reset();
}

}  // namespace wrapq
