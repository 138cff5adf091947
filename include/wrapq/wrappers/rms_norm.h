#pragma once

#include "wrapq/wrappers/wrapper.h"

namespace wrapq {

/// RMS normalization over the last axis. Its gain and output are quantized under the placement `everything`.
class WRAPQ_API QuantRMSNormImpl : public Wrapper {
 public:
  QuantRMSNormImpl(Tensor weight, double epsilon);

  Tensor forward(const Tensor& x);
  const Tensor& weight() const { return weight_; }

  Site output{Role::other};

 private:
  Tensor weight_;
  double epsilon_;
  Site gain_{Role::gain};
};
TORCH_MODULE(QuantRMSNorm);

}  // namespace wrapq
