#pragma once

#include "onnx/graph.h"

namespace wrapq::exporting {

using ValueTypes = std::unordered_map<Name, onnx::TypeProto_Tensor>;

/// That of the standard ops, or 0.
int64_t opset_of(const onnx::ModelProto& model);

bool has_fixed_shape(const onnx::TypeProto_Tensor& type);

/// What ONNX's shape inference can tell of each tensor, at any depth.
ValueTypes infer_types(const Graph& graph);

/// Converts a normalized graph whose opset is out of these bounds. A `most` of 0 is none. What its nodes
/// compute keeps its name.
void bound_opset(Graph& graph, int64_t least, int64_t most);

}  // namespace wrapq::exporting
