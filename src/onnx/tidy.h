#pragma once

#include "onnx/graph.h"

namespace wrapq::exporting {

/// Drops what no output needs, stores matrices transposed where they are only read so, and gives the outputs'
/// names to the nodes that compute them.
void tidy(Graph& graph);

}  // namespace wrapq::exporting
