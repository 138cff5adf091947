#pragma once

#include "wrapq/core/spec.h"

namespace wrapq {

/// Whether the spec is a small float in groups whose scales are small floats too, as NVFP4 and MX are.
inline bool is_block_format(const Spec& spec) {
  const bool has_groups = spec.group_size > 0 || spec.granularity == Granularity::group;
  return (spec.fp8_scale || spec.power_of_two) && has_groups && !Format::named(spec.format).is_integer();
}

/// The nearest E4M3 numbers that are not subnormal, with their signs.
Tensor nearest_fp8_scales(const Tensor& scales);

/// The least power of two that brings `scales` within the range of E4M3.
Tensor power_for_fp8(const Tensor& scales);

}  // namespace wrapq
