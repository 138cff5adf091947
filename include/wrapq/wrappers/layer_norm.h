#pragma once

#include <vector>

#include "wrapq/wrappers/wrapper.h"

namespace torch::nn {
class LayerNorm;
}

namespace wrapq {

/// Layer normalization. Its gain and output are quantized under the placement `everything`.
class WRAPQ_API QuantLayerNormImpl : public Wrapper {
 public:
  explicit QuantLayerNormImpl(const torch::nn::LayerNorm& norm);
  /// `weight` and `bias` may be undefined.
  QuantLayerNormImpl(std::vector<int64_t> shape, Tensor weight, Tensor bias, double epsilon);

  Tensor forward(const Tensor& x);

 private:
  std::vector<int64_t> shape_;
  Tensor weight_;
  Tensor bias_;
  double epsilon_;
  Site gain_{Role::gain};
  Site output_{Role::other};
};
TORCH_MODULE(QuantLayerNorm);

}  // namespace wrapq
