// Scales, codes and transforms are kept on the host, and go to a GPU when a tensor there needs them.
#pragma once

#include <memory>
#include <optional>

#include "wrapq/core/quantizer.h"

namespace wrapq {

/// As `Tensor::to`, but a copy to a GPU joins its queue, and does not wait for that to drain.
inline Tensor moved_to(const Tensor& values, at::Device device, std::optional<at::ScalarType> dtype = {}) {
  const at::ScalarType type = dtype.value_or(values.scalar_type());
  if (values.device() == device && values.scalar_type() == type) return values;
  return values.to(device, type, /*non_blocking=*/device.is_cuda());
}

/// A weight's quantizer, or a copy of its scales and codes if those are not on `device`.
std::shared_ptr<const Quantizer> codes_on(at::Device device, const std::shared_ptr<Quantizer>& quantizer);

}  // namespace wrapq
