#pragma once

#include "onnx/graph.h"

namespace wrapq::exporting {

/// Stores a lowered graph's weights in float16, and computes in it wherever that is safe. Inputs and outputs,
/// of subgraphs too, keep their types, and so do the `float32_ops`. Returns how many values it had to clamp.
int64_t convert_to_float16(Graph& graph, const std::vector<std::string>& float32_ops);

}  // namespace wrapq::exporting
