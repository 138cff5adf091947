#include "onnx/inspect/survey.h"

namespace wrapq {

using exporting::FileLayer;
using exporting::Node;
using exporting::Rounding;
using exporting::Survey;

Inspection inspect(const std::filesystem::path& path) {
  const Survey survey(path);
  const onnx::ModelProto& header = survey.parts.graph.header;
  Inspection result{.producer = header.producer_name(),
                    .opset = exporting::opset_of(header),
                    .quantize_nodes = survey.roundings.quantize_nodes,
                    .dequantize_nodes = survey.roundings.dequantize_nodes,
                    .problems = find_problems(survey)};
  if (!header.producer_version().empty()) result.producer += " " + header.producer_version();
  for (const Rounding& rounding : survey.roundings.tensors)
    result.tensors.push_back(survey.describe(rounding));
  for (const FileLayer& found : survey.parts.layers) {
    if (survey.layer_at(found.node) != nullptr && survey.weight_of(found) == nullptr)
      result.float_layers.push_back(found.node->name());
  }
  for (const auto& bare : survey.parts.bare) {
    if (survey.roundings.at(*bare.node, 0) == nullptr && survey.roundings.at(*bare.node, 1) == nullptr)
      result.float_layers.push_back(bare.node->name());
  }
  for (const auto& entry : header.metadata_props()) {
    if (entry.key().starts_with("wrapq.")) result.metadata[entry.key()] = entry.value();
  }
  return result;
}

std::vector<QuantizedNode> quantized_nodes(const std::filesystem::path& path) {
  const Survey survey(path);
  const auto is_constant = [&](const exporting::Name& value) {
    return survey.parts.weights.is_constant(value);
  };
  std::vector<QuantizedNode> found;
  for (const Node* node : survey.parts.index.nodes) {
    if (exporting::is_op(node, {"Identity", "Cast", "Shape"}) || is_constant(node->output(0))) continue;
    QuantizedNode entry{node->name(), survey.file_op(*node)};
    if (const Rounding* bias = survey.roundings.at(*node, 2)) entry.bias = type_name(*bias);
    for (const int input : {1, 0}) {
      if (const Rounding* rounding = survey.roundings.at(*node, input))
        (is_constant(rounding->value) ? entry.weights : entry.activation) = type_name(*rounding);
    }
    if (!entry.activation.empty() || !entry.weights.empty()) found.push_back(std::move(entry));
  }
  return found;
}

}  // namespace wrapq
