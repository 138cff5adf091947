#pragma once

#include <vector>

#include "wrapq/core/model.h"

namespace wrapq {

/// Readies a converted model for quantization-aware training: each call then rounds the weights as they are,
/// with straight-through gradients. Until they change, it computes what it did before.
///
/// With `learn_scales` it returns tensors for the optimizer: each quantizer's `log_gain`.
WRAPQ_API std::vector<Tensor> begin_training(Model& model, bool learn_scales = true);

/// Fixes the scales that were learned and rounds the weights once, so that the model can be saved and
/// exported.
WRAPQ_API void end_training(Model& model);

}  // namespace wrapq
