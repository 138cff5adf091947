#pragma once

#include "onnx/graph.h"
#include "wrapq/core/model.h"

namespace wrapq {
class QuantTextModelImpl;
}

// Each of these gives a float graph with a marker wherever a site rounds.
namespace wrapq::exporting {

/// With a past, and with dynamic batch and lengths.
Graph trace_text(QuantTextModelImpl& model);
/// For one sequence of `length` tokens and no past.
Graph trace_fixed_text(QuantTextModelImpl& model, int64_t length);
/// With the example's shapes, and a dynamic batch if the graph does not depend on its size.
Graph trace_example(Model& model, const Batch& example);

}  // namespace wrapq::exporting
