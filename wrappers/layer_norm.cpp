#include "wrapq/wrappers/layer_norm.h"

#include <ATen/ops/layer_norm.h>
#include <torch/nn/modules/normalization.h>

namespace wrapq {

QuantLayerNormImpl::QuantLayerNormImpl(const torch::nn::LayerNorm& norm)
    : QuantLayerNormImpl(norm->options.normalized_shape(), norm->weight, norm->bias, norm->options.eps()) {}

QuantLayerNormImpl::QuantLayerNormImpl(std::vector<int64_t> shape, Tensor weight, Tensor bias, double epsilon)
    : Wrapper("QuantLayerNorm"),
      shape_(std::move(shape)),
      weight_(std::move(weight)),
      bias_(std::move(bias)),
      epsilon_(epsilon) {
  register_slot("weight", weight_);
  register_slot("bias", bias_);
  gain_.constant = &weight_;
  if (weight_.defined()) register_site("weight_quantizer", gain_);
  register_site("output_quantizer", output_);
}

Tensor QuantLayerNormImpl::forward(const Tensor& x) {
  return output_(at::layer_norm(x, shape_, weight_.defined() ? gain_(weight_) : weight_, bias_, epsilon_));
}

}  // namespace wrapq
