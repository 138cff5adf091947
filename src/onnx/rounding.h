#pragma once

#include "onnx/graph.h"
#include "wrapq/core/layer.h"

namespace wrapq::exporting {

/// Throws unless the quantizer of `site` has an ONNX form.
void check_form(const Site& site, const Target& target);

/// The type of an activation's codes in the file.
DataType activation_type(const Quantizer& quantizer, const Target& target);
/// Rounds the activation `x` and back: a Q and a DQ.
Name round_activation(Graph& graph, const Name& x, const Quantizer& quantizer, const Target& target);

/// How Q and DQ are told which elements share a scale.
struct ScaleLayout {
  /// The shape of the scale and the zero point.
  Ints dims;
  std::optional<int64_t> axis;
  int64_t block = 0;

  std::vector<Attribute> attributes() const {
    if (!axis) return {};
    if (block == 0) return {{"axis", *axis}};
    return {{"axis", *axis}, {"block_size", block}};
  }
};

/// The constants that hold one weight.
struct StoredWeight {
  Name codes;
  Name scale;
  /// Empty if there is none.
  Name zero_point;
  ScaleLayout layout;
};

StoredWeight store_weight(Graph& graph, const Quantizer& quantizer, const Ints& shape);

/// What happens to a matrix before its DQ. A runtime does all of it once, as it loads the file.
struct WeightForm {
  bool transposed = false;
  /// Codes of 4 bits become int8.
  bool widened = false;
  /// Above 0, the DQ reads copies that no DQ with another number shares.
  int64_t copy = 0;
  /// The DQ stands in a subgraph, and reads a copy of the codes that is made there.
  bool local = false;
};

/// The values of a weight: its codes behind a DQ.
Name dequantized_weight(Graph& graph, const Quantizer& quantizer, const Ints& shape, WeightForm form = {});
/// The same for a norm's gain, which the simulation rounds anew on each call.
Name dequantized_gain(Graph& graph, const Quantizer& quantizer, const Constant& gain);
/// The rows of a table at `ids`. Only they are dequantized. The Gather of the codes is called `name`.
Name dequantized_rows(Graph& graph, const Quantizer& quantizer, const Ints& shape, const Name& ids,
                      const std::string& name);
/// The layer's bias as int32 behind a DQ.
Name dequantized_bias(Graph& graph, const Layer& layer);

}  // namespace wrapq::exporting
