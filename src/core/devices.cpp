#include "core/devices.h"

namespace wrapq {

std::shared_ptr<const Quantizer> codes_on(at::Device device, const std::shared_ptr<Quantizer>& quantizer) {
  if (!quantizer->has_codes() || quantizer->packed_codes().device() == device) return quantizer;
  const Spec& spec = quantizer->spec();
  // Without the observer, which may be a user's and costly to make.
  auto copy = std::make_shared<Quantizer>(quantizer->name(),
                                          Spec{.format = spec.format, .group_size = spec.group_size});
  copy->set_scaling({moved_to(quantizer->scale(), device), moved_to(quantizer->zero_point(), device)});
  copy->set_packed_codes(moved_to(quantizer->packed_codes(), device), quantizer->shape());
  return copy;
}

}  // namespace wrapq
