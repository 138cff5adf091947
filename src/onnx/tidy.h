#pragma once

#include "onnx/graph.h"

namespace wrapq::exporting {

/// Drops what no output needs, stores matrices transposed where they are only read so, and gives the outputs'
/// names to the nodes that compute them.
void tidy(Graph& graph);

/// The first two of those.
void drop_unused(Graph& graph);

/// Gives each subgraph its own small constants, and its own scales and zero points of any size.
void copy_constants_into_subgraphs(Graph& graph);

}  // namespace wrapq::exporting
