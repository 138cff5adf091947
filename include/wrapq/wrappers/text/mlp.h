#pragma once

#include "wrapq/wrappers/activation.h"
#include "wrapq/wrappers/linear.h"
#include "wrapq/wrappers/text/config.h"
#include "wrapq/wrappers/text/weights.h"

namespace wrapq {

/// The gated MLP: down(activation(gate(x)) * up(x)).
class WRAPQ_API QuantMlpImpl : public Wrapper {
 public:
  QuantMlpImpl(const TextConfig& config, const Weights& weights);

  Tensor forward(const Tensor& hidden);
  /// The input of `down_proj`.
  Tensor expand(const Tensor& hidden);

  QuantLinear gate_proj;
  QuantLinear up_proj;
  QuantActivation act_fn;
  QuantLinear down_proj;
};
TORCH_MODULE(QuantMlp);

}  // namespace wrapq
