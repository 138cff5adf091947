#include "serving/stored_layer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>

#include "wrapq/core/error.h"

namespace wrapq::serving {
namespace {

nlohmann::json arguments_of(const Site& site) {
  if (!site.rounds()) return nullptr;
  const Spec& spec = site.quantizer->spec();
  const Format format = Format::named(spec.format);
  nlohmann::json arguments{{"num_bits", format.bits},
                           {"type", format.is_integer() ? "int" : "float"},
                           {"symmetric", spec.is_symmetric()},
                           {"strategy", granularity_name(spec.granularity.value_or(Granularity::tensor))},
                           {"dynamic", spec.dynamic}};
  if (spec.group_size > 0) arguments["group_size"] = spec.group_size;
  if (!spec.fp8_scale) return arguments;
  arguments.update({{"strategy", "tensor_group"}, {"scale_dtype", "torch.float8_e4m3fn"}});
  if (spec.dynamic) arguments["dynamic"] = "local";
  return arguments;
}

std::string format_of(const Layer& layer) {
  const Spec& weights = layer.weight_site.quantizer->spec();
  if (weights.fp8_scale) return "nvfp4-pack-quantized";
  if (weights.format == "fp8_e4m3") return layer.input_site.rounds() ? "float-quantized" : "naive-quantized";
  return layer.input_site.rounds() && weights.format == "int8" ? "int-quantized" : "pack-quantized";
}

/// Signed codes, moved up to start at 0, fill each row's int32 words from the lowest bit.
Tensor packed_words(const Tensor& codes, int bits) {
  const int64_t in_word = 32 / bits;
  const Tensor raised = (codes.to(at::kShort) + (1 << (bits - 1))).to(at::kByte);
  const Tensor whole = at::constant_pad_nd(raised, {0, (in_word - codes.size(1) % in_word) % in_word});
  return (bits == 8 ? whole : pack_codes(whole, bits)).reshape({codes.size(0), -1}).view(at::kInt);
}

/// What NVFP4 divides the group's scales by. Each layer's own is a power of two, so the least one suits all.
Tensor shared_divisor(const Group& group) {
  Tensor largest;
  for (const Layer* layer : group.layers) {
    if (!layer->weight_site.rounds() || !layer->weight_site.quantizer->spec().fp8_scale) continue;
    const Tensor own = layer->weight_site.quantizer->scale().max();
    largest = largest.defined() ? largest.maximum(own) : own;
  }
  const Tensor peak = largest * Format::named("fp4_e2m1").highest();
  return tensor_scale_for({-peak, peak}, {.format = "fp4_e2m1", .power_of_two = true})
      .reciprocal()
      .reshape({1});
}

TensorMap stored_weight(const Layer& layer, const Group& group) {
  const Quantizer& quantizer = *layer.weight_site.quantizer;
  const Spec& spec = quantizer.spec();
  if (spec.fp8_scale) {
    const Tensor divisor = shared_divisor(group);
    return {{"weight_packed", quantizer.packed_codes().reshape({layer.weight.size(0), -1})},
            {"weight_scale", (quantizer.scale() * divisor).to(at::kFloat8_e4m3fn)},
            {"weight_global_scale", divisor}};
  }
  Tensor scale = spec.granularity == Granularity::tensor ? quantizer.scale().reshape({1}) : quantizer.scale();
  if (const Tensor half = scale.to(at::kHalf); spec.group_size > 0 && half.to(at::kFloat).equal(scale))
    scale = half;
  if (format_of(layer) != "pack-quantized") return {{"weight", quantizer.codes()}, {"weight_scale", scale}};
  return {{"weight_packed", packed_words(quantizer.codes(), Format::named(spec.format).bits)},
          {"weight_scale", scale},
          {"weight_shape", at::tensor(layer.weight.sizes(), at::kLong)}};
}

TensorMap stored_input(const Quantizer& quantizer) {
  const Spec& spec = quantizer.spec();
  if (spec.fp8_scale) return {{"input_global_scale", quantizer.scale().reciprocal().reshape({1})}};
  if (spec.dynamic) return {};
  TensorMap stored{{"input_scale", quantizer.scale().reshape({1})}};
  // The format's integers are all signed.
  const int shift = spec.format == "uint8" ? 128 : 0;
  if (!spec.is_symmetric())
    stored["input_zero_point"] = (quantizer.zero_point() - shift).to(at::kChar).reshape({1});
  return stored;
}

}  // namespace

nlohmann::json scheme_of(const Layer& layer) {
  return {{"weights", arguments_of(layer.weight_site)},
          {"input_activations", arguments_of(layer.input_site)},
          {"format", format_of(layer)}};
}

void store_rounded_layer(const Layer& layer, const Group& group, TensorMap& tensors) {
  TensorMap stored = stored_weight(layer, group);
  if (layer.input_site.rounds()) stored.merge(stored_input(*layer.input_site.quantizer));
  for (const auto& [name, tensor] : stored) tensors[fmt::format("{}.{}", layer.name, name)] = tensor;
}

}  // namespace wrapq::serving
