// The forms that need no Quantize or Dequantize node: ONNX Runtime's products on codes.
#pragma once

#include "onnx/graph.h"
#include "wrapq/core/layer.h"

namespace wrapq::exporting {

/// Whether the layer is a MatMulInteger on an input that is rounded as it passes.
bool has_dynamic_product(const Layer& layer);
/// The product of `x`, which is not yet rounded, and the layer's weight. Its main node is called `name`.
Name dynamic_product(Graph& graph, const Name& x, const Layer& layer, const std::string& name);

/// Whether a weight of this spec can be that of a MatMulNBits or a MatMulBnb4.
bool is_packable(const Spec& spec);
bool has_packed_product(const Layer& layer);
Name packed_product(Graph& graph, const Name& x, const Layer& layer, const std::string& name,
                    int64_t accuracy_level);

/// Whether a runtime can make floats of the weight once, as it loads the file.
bool is_foldable(const Quantizer& quantizer);
/// The weight's values in that form. A DQ would run on every call.
Name foldable_weight(Graph& graph, const Quantizer& quantizer, const Ints& shape);

}  // namespace wrapq::exporting
