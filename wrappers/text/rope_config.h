#pragma once

#include "wrappers/text/config_section.h"

namespace wrapq {

/// What a model's RoPE settings fall back on.
struct RopeDefaults {
  double theta;
  int64_t max_positions;
  bool multimodal;
};

/// Reads `rope_parameters`, or the older `rope_scaling` and `rope_theta`, with transformers' precedence.
RopeConfig read_rope_config(const ConfigSection& model, const RopeDefaults& defaults);

}  // namespace wrapq
