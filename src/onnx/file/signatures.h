#pragma once

#include "onnx/graph.h"

namespace wrapq::exporting {

/// Throws if a standard op lacks an input, an output or an attribute that its schema asks for, or has one of
/// another type. The passes, and ONNX's own, read those unchecked.
void check_signatures(const Graph& graph);

}  // namespace wrapq::exporting
