#include "core/served_specs.h"

#include <algorithm>

#include "wrapq/core/error.h"

namespace wrapq {
namespace {

bool is_nvfp4(const Spec& spec) {
  return spec.fp8_scale && spec.format == "fp4_e2m1" && spec.group_size == 16;
}

bool is_served_weight(const Spec& spec) {
  if (spec.fp8_scale) return is_nvfp4(spec);
  const bool has_rows = spec.granularity != Granularity::token && spec.axis.value_or(0) == 0;
  if (spec.format == "fp8_e4m3") return has_rows && spec.group_size == 0;
  return (spec.format == "int4" || spec.format == "int8") && spec.is_symmetric() && has_rows;
}

bool is_served_input(const Spec& spec) {
  if (spec.fp8_scale) return is_nvfp4(spec);
  return (spec.format == "int8" || spec.format == "uint8" || spec.format == "fp8_e4m3") &&
         (spec.granularity == Granularity::tensor || spec.granularity == Granularity::token) &&
         !(spec.dynamic && spec.power_of_two);
}

}  // namespace

void check_served_model(Model& model) {
  const std::vector<Layer*> layers = model.layers();
  const auto has = [&](std::string_view name) { return std::ranges::count(layers, name, &Layer::name) > 0; };
  if (model.residual_stream() && has("model.embed_tokens") && has("lm_head")) return;
  fail(
      "compressed-tensors checkpoints are for Llama, Mistral, Qwen2 and Qwen3 with their language model "
      "head.");
}

void check_served_spec(const Site& site, const Layer* layer, const Spec& spec) {
  const auto require = [&](bool holds, std::string_view rule) {
    if (!holds) fail("'{}' is {}, and in compressed-tensors {}.", site.name, spec.describe(), rule);
  };
  require(layer != nullptr && (site.role == Role::weight || site.role == Role::input),
          "only the weights and inputs of the decoder's Linear layers are rounded");
  if (site.role == Role::input)
    return require(is_served_input(spec),
                   "an input is NVFP4, or 8 bits with a scale for the tensor or a token");
  require(is_served_weight(spec), "a weight is symmetric int4 or int8, E4M3 without groups, or NVFP4");
  require(spec.group_size == 0 || layer->weight.size(1) % spec.group_size == 0,
          fmt::format("whole groups must fill its {} inputs", layer->weight.size(1)));
}

}  // namespace wrapq
