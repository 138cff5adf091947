#pragma once

#include <filesystem>

#include "wrapq/core/model.h"

namespace wrapq {

/// Writes a converted model's recipe, scales, packed weights and transforms into `folder`.
/// `floats` are its other tensors, by name; those that are quantized weights are left out.
WRAPQ_API void save(Model& model, const std::filesystem::path& folder, const TensorMap& floats);

/// Makes a float model of the same architecture the converted one in `folder`. Returns the saved `floats`, for
/// the caller to put in their places. After an error the model is as it was.
WRAPQ_API TensorMap load(const std::filesystem::path& folder, Model& model);

}  // namespace wrapq
