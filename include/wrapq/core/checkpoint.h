#pragma once

#include <filesystem>

#include "wrapq/core/model.h"

namespace wrapq {

/// Writes a converted model's recipe, scales, packed weights and transforms into `folder`.
/// `floats` are its other tensors, by name. Quantized weights are left out, and a tied tensor is stored once.
WRAPQ_API void save(Model& model, const std::filesystem::path& folder, const TensorMap& floats);

/// Makes a float model of the same architecture the converted one in `folder`. `floats` are the model's
/// tensors, as for `save`, and take the saved values. After an error the model is as it was.
WRAPQ_API void load(const std::filesystem::path& folder, Model& model, const TensorMap& floats);

}  // namespace wrapq
