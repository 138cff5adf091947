#pragma once

#include "wrapq/wrappers/wrapper.h"

namespace wrapq {

/// RMS normalization over the last axis. Its gain and output are quantized under the placement `everything`.
class WRAPQ_API QuantRMSNormImpl : public Wrapper {
 public:
  QuantRMSNormImpl(Tensor weight, double epsilon);

  Tensor forward(const Tensor& x);
  const Tensor& weight() const { return weight_; }

  Site gain{Role::gain};
  Site output{Role::other};

 private:
  Tensor weight_;
  double epsilon_;
};
TORCH_MODULE(QuantRMSNorm);

}  // namespace wrapq
