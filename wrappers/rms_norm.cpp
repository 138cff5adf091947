#include "wrapq/wrappers/rms_norm.h"

#include <ATen/ops/rms_norm.h>

#include "core/devices.h"
#include "wrapq/core/error.h"

namespace wrapq {

QuantRMSNormImpl::QuantRMSNormImpl(Tensor weight, double epsilon)
    : Wrapper("QuantRMSNorm"), weight_(std::move(weight)), epsilon_(epsilon) {
  if (!weight_.defined() || weight_.dim() != 1) fail("a QuantRMSNorm needs a weight with one axis.");
  register_slot("weight", weight_);
  gain.constant = &weight_;
  register_site("weight_quantizer", gain);
  register_site("output_quantizer", output);
}

Tensor QuantRMSNormImpl::forward(const Tensor& x) {
  return output(
      at::rms_norm(x, weight_.sizes(), moved_to(gain(weight_), x.device(), x.scalar_type()), epsilon_));
}

}  // namespace wrapq
