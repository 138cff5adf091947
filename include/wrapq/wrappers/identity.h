#pragma once

#include "wrapq/wrappers/wrapper.h"

namespace wrapq {

/// A place for a quantizer on any tensor. The role decides which placement rounds it.
class WRAPQ_API QuantIdentityImpl : public Wrapper {
 public:
  explicit QuantIdentityImpl(Role role = Role::input);

  Tensor forward(const Tensor& x) { return output_(x); }

 private:
  Site output_;
};
TORCH_MODULE(QuantIdentity);

}  // namespace wrapq
