#pragma once

#include "onnx/graph.h"
#include "wrapq/core/layer.h"

namespace wrapq::exporting {

/// Throws unless the quantizer of `site` has an ONNX form.
void check_form(const Site& site);

/// The type of an activation's codes in the file.
DataType activation_type(const Quantizer& quantizer, const Target& target);
/// Rounds the activation `x` and back: a Q and a DQ.
Name round_activation(Graph& graph, const Name& x, const Quantizer& quantizer, const Target& target);

/// The values of a weight: its codes behind a DQ. A matrix can be `transposed` while it is still codes.
Name dequantized_weight(Graph& graph, const Quantizer& quantizer, const Ints& shape, bool transposed = false);
/// The rows of a table at `ids`. Only they are dequantized.
Name dequantized_rows(Graph& graph, const Quantizer& quantizer, const Ints& shape, const Name& ids);
/// The layer's bias as int32 behind a DQ.
Name dequantized_bias(Graph& graph, const Layer& layer);

}  // namespace wrapq::exporting
