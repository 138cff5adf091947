#pragma once

#include <string>

#include "wrapq/wrappers/wrapper.h"

namespace wrapq {

/// An elementwise function. Its output is quantized under the placement `everything`.
class WRAPQ_API QuantActivationImpl : public Wrapper {
 public:
  /// "silu", "swish", "relu", "gelu", "gelu_new", "gelu_pytorch_tanh", "sigmoid" or "tanh", as in
  /// transformers.
  explicit QuantActivationImpl(const std::string& function);

  Tensor forward(const Tensor& x);

 private:
  Tensor (*function_)(const Tensor&);
  Site output_{Role::other};
};
TORCH_MODULE(QuantActivation);

}  // namespace wrapq
