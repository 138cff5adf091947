#include "wrapq/wrappers/identity.h"

#include "wrapq/core/error.h"

namespace wrapq {

QuantIdentityImpl::QuantIdentityImpl(Role role) : Wrapper("QuantIdentity"), output_(role) {
  if (output_.is_constant()) fail("a QuantIdentity rounds an activation, so its role cannot be a weight's.");
  register_site("output_quantizer", output_);
}

}  // namespace wrapq
