#pragma once

#include "onnx/file/stored_tensors.h"
#include "onnx/graph.h"

namespace wrapq::exporting {

/// Brings a graph from a file into the form that our own have:
/// - names are unique across subgraphs, every node has one, and nodes are in order;
/// - initializers and Constant nodes, at any depth, are in `constants` and not among the inputs;
/// - an Identity stands before each output that is computed, and nowhere else.
void normalize(Graph& graph, StoredTensors& tensors);

}  // namespace wrapq::exporting
