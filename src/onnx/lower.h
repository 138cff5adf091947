#pragma once

#include <vector>

#include "onnx/graph.h"
#include "wrapq/core/layer.h"

namespace wrapq::exporting {

/// Replaces each marker with what `target` runs fast and rounds as the simulation does.
///
/// A weight's marker reads a constant of the quantizer's own shape, so a Linear is MatMul(x,
/// Transpose(marker)).
void lower(Graph& graph, const std::vector<const Layer*>& layers, const Target& target);

}  // namespace wrapq::exporting
