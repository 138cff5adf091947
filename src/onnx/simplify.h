#pragma once

#include "onnx/graph.h"

namespace wrapq::exporting {

/// Rewrites what exporters spell in ways that ONNX Runtime runs slowly. The graph stays standard ONNX, and
/// gives the same finite values. Nodes that lose their readers are left for `tidy`.
void simplify_for_runtime(Graph& graph);

}  // namespace wrapq::exporting
