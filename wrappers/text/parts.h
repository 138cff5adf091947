#pragma once

#include "wrapq/wrappers/linear.h"
#include "wrapq/wrappers/rms_norm.h"
#include "wrapq/wrappers/text/weights.h"

namespace wrapq {

inline QuantLinear load_linear(const Weights& weights, int64_t outputs, int64_t inputs, bool has_bias) {
  return QuantLinear(weights.get("weight", {outputs, inputs}),
                     has_bias ? weights.get("bias", {outputs}) : Tensor());
}

inline QuantRMSNorm load_norm(const Weights& weights, int64_t width, double epsilon) {
  return QuantRMSNorm(weights.get("weight", {width}), epsilon);
}

}  // namespace wrapq
