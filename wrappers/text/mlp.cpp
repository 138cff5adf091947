#include "wrapq/wrappers/text/mlp.h"

#include <ATen/TensorOperators.h>

#include "wrappers/text/parts.h"

namespace wrapq {

QuantMlpImpl::QuantMlpImpl(const TextConfig& config, const Weights& weights)
    : Wrapper("QuantMlp"),
      gate_proj(
          load_linear(weights["gate_proj"], config.intermediate_size, config.hidden_size, config.mlp_bias)),
      up_proj(load_linear(weights["up_proj"], config.intermediate_size, config.hidden_size, config.mlp_bias)),
      act_fn(config.activation),
      down_proj(
          load_linear(weights["down_proj"], config.hidden_size, config.intermediate_size, config.mlp_bias)) {
  register_module("gate_proj", gate_proj);
  register_module("up_proj", up_proj);
  register_module("down_proj", down_proj);
  register_module("act_fn", act_fn);
  QuantLinearImpl::share_input({gate_proj.get(), up_proj.get()});
}

Tensor QuantMlpImpl::forward(const Tensor& hidden) { return down_proj(expand(hidden)); }

Tensor QuantMlpImpl::expand(const Tensor& hidden) {
  const auto projected = QuantLinearImpl::project(hidden, {gate_proj.get(), up_proj.get()});
  return act_fn(projected[0]) * projected[1];
}

}  // namespace wrapq
