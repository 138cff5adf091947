// TensorRT's forms of NVFP4 and MXFP8.
#pragma once

#include "core/block_specs.h"
#include "onnx/graph.h"

namespace wrapq::exporting {

/// Whether a block format is one of the two that have a form.
bool has_block_form(const Spec& spec);

Name round_in_blocks(Graph& graph, const Name& x, const Quantizer& quantizer);
/// The values of a weight, [out, in].
Name weight_in_blocks(Graph& graph, const Quantizer& quantizer);

}  // namespace wrapq::exporting
