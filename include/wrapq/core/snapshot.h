#pragma once

#include <string>

#include "wrapq/core/model.h"

namespace wrapq {

/// All that quantization has added to a model, at any stage, but for the samples kept for the verdict.
/// Its tensors are the model's own, and no copies.
struct Snapshot {
  /// JSON.
  std::string description;
  TensorMap tensors;
};

WRAPQ_API Snapshot snapshot(Model& model);

/// Puts a model with the same weights, prepared or not, in the state of `saved`. After an error it is as it
/// was.
WRAPQ_API void restore(Model& model, const Snapshot& saved);

}  // namespace wrapq
