#pragma once

#include <vector>

#include "onnx/graph.h"
#include "wrapq/core/layer.h"
#include "wrapq/core/recipe.h"

namespace wrapq::exporting {

/// Replaces each marker with what the recipe's target runs fast and rounds as the simulation does. Returns
/// how many values float16 has clamped.
///
/// A weight's marker reads a constant of the quantizer's own shape, so a Linear is MatMul(x,
/// Transpose(marker)).
int64_t lower(Graph& graph, const std::vector<const Layer*>& layers, const Recipe& recipe);

}  // namespace wrapq::exporting
