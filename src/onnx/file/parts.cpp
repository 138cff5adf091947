#include "onnx/file/parts.h"

namespace wrapq::exporting {
namespace {

template <class Map>
typename Map::mapped_type or_null(const Map& map, const typename Map::key_type& key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : found->second;
}

}  // namespace

Parts::Parts(const Graph& graph, Runtime* runtime)
    : graph(graph), index(graph.proto.node()), types(infer_types(graph)), weights(graph, index, runtime) {
  find_layers(*this);
  find_sites(*this);
  find_channel_spaces(*this);
}

FileLayer* Parts::layer_at(const Node* node) const { return or_null(layers_by_node, node); }

FileLayer* Parts::layer_making(const Name& value) const { return or_null(layers_by_output, value); }

const Place* Parts::place_of(const Name& value) const { return or_null(places_by_value, value); }

std::optional<int> Parts::rank_of(const Name& value) const {
  const auto found = types.find(value);
  if (found == types.end() || !found->second.has_shape()) return {};
  return found->second.shape().dim_size();
}

bool moves_values(const Node& node) {
  return is_op(&node, {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Expand",
                       "MaxPool", "Relu", "Clip", "Cast", "Dropout"});
}

const Node* rectifier_after(const Parts& parts, const Name& value) {
  const Node* reader = parts.index.sole_reader(value);
  if (!is_op(reader, {"Relu", "Clip"})) return nullptr;
  for (const Name& bound : {input_of(*reader, 1), input_of(*reader, 2)}) {
    const Tensor values = parts.weights.floats(bound);
    if (!bound.empty() && (!values.defined() || values.numel() != 1)) return nullptr;
  }
  return reader;
}

}  // namespace wrapq::exporting
