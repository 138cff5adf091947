#pragma once

#include "onnx/graph.h"

namespace wrapq::exporting {

using ValueTypes = std::unordered_map<Name, onnx::TypeProto_Tensor>;

/// What ONNX's shape inference can tell of each tensor, at any depth.
ValueTypes infer_types(const Graph& graph);

/// Converts a normalized graph whose opset is below `least`. What its nodes compute keeps its name.
void raise_opset(Graph& graph, int64_t least);

}  // namespace wrapq::exporting
