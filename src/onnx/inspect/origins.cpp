// Says what made an activation, also where an exporter has spelled that out in small ops.
#include <map>

#include "onnx/inspect/survey.h"

namespace wrapq::exporting {
namespace {

class Origins {
 public:
  explicit Origins(const Survey& survey) : survey_(survey), parts_(survey.parts) {}

  /// The node that computed `value`, past what only moves, scales, shifts or mixes its channels.
  const Node* maker(const Name& value) const {
    const Node* node = parts_.index.producer(value);
    while (node != nullptr) {
      const bool mixes = parts_.layer_at(node) != nullptr && survey_.layer_at(node) == nullptr;
      const bool is_affine = is_op(node, {"Add", "Sub", "Mul", "Div"}) && variable_input(*node) >= 0;
      const bool moves = moves_values(*node) && !is_op(node, {"Relu", "MaxPool"}) && !is_relu6(*node);
      if (!mixes && !is_affine && !moves) break;
      node = parts_.index.producer(exporting::input_of(*node, is_affine ? variable_input(*node) : 0));
    }
    return node;
  }

  bool is_attention_output(const Node* node) const {
    if (!is_op(node, {"MatMul"})) return node != nullptr && node->op_type().ends_with("Attention");
    const Node* left = operand(node, 0);
    // Exporters replace the NaN of a row that is all masked.
    if (is_op(left, {"Where"})) left = operand(left, 2);
    return is_op(left, {"Softmax"});
  }

  std::string name_of(const Node* node) const {
    if (node == nullptr) return "model inputs";
    if (is_attention_output(node)) return "attention outputs";
    if (is_op(node, {"Add"})) return "sums";
    return op_name(node) + " outputs";
  }

 private:
  /// The input of a binary op whose other one is constant, or -1.
  int variable_input(const Node& node) const {
    const auto is_constant = [&](int input) {
      return parts_.weights.is_constant(exporting::input_of(node, input));
    };
    return is_constant(1) ? 0 : is_constant(0) ? 1 : -1;
  }

  bool is_relu6(const Node& node) const {
    const Tensor low =
        is_op(&node, {"Clip"}) ? parts_.weights.floats(exporting::input_of(node, 1)) : Tensor();
    return low.defined() && low.numel() == 1 && low.item<float>() == 0;
  }

  const Node* operand(const Node* node, int input) const { return maker(exporting::input_of(*node, input)); }

  std::string norm_name(const Node* scaled) const {
    return is_op(scaled, {"Sub"}) && is_op(operand(scaled, 1), {"ReduceMean"}) ? "LayerNorm" : "RMSNorm";
  }

  std::string product_name(const Node* node, bool may_be_gated) const {
    for (const int input : {1, 0}) {
      const Node* factor = operand(node, input);
      if (is_op(factor, {"Erf", "Tanh"})) return "GELU";
      if (is_op(factor, {"Sigmoid"}) && operand(factor, 0) == operand(node, 1 - input)) return "SiLU";
      if (is_op(factor, {"Reciprocal", "Sqrt"})) return norm_name(operand(node, 1 - input));
      if (!may_be_gated || factor == nullptr) continue;
      const std::string gate = is_op(factor, {"Mul"}) ? product_name(factor, false) : op_name(factor);
      if (gate == "GELU" || gate == "SiLU") return "gated " + gate;
    }
    return "Mul";
  }

  std::string op_name(const Node* node) const {
    static const std::map<std::string, std::string> names = {{"LayerNormalization", "LayerNorm"},
                                                             {"SkipLayerNormalization", "LayerNorm"},
                                                             {"RMSNormalization", "RMSNorm"},
                                                             {"SimplifiedLayerNormalization", "RMSNorm"},
                                                             {"BatchNormalization", "BatchNorm"},
                                                             {"Gelu", "GELU"},
                                                             {"FastGelu", "GELU"},
                                                             {"BiasGelu", "GELU"},
                                                             {"Swish", "SiLU"},
                                                             {"Relu", "ReLU"},
                                                             {"Clip", "ReLU6"}};
    if (const FileLayer* found = survey_.layer_at(node); found && found->layer.kind == Layer::Kind::linear)
      return "Linear";
    if (is_op(node, {"Mul"})) return product_name(node, /*may_be_gated=*/true);
    if (is_op(node, {"Div"}) && is_op(operand(node, 1), {"Sqrt"})) return norm_name(operand(node, 0));
    const auto found = names.find(node->op_type());
    return found == names.end() ? node->op_type() : found->second;
  }

  const Survey& survey_;
  const Parts& parts_;
};

}  // namespace

std::string origin_of(const Survey& survey, const Name& value) {
  const Origins origins(survey);
  return origins.name_of(origins.maker(value));
}

bool is_attention_output(const Survey& survey, const Node* node) {
  return Origins(survey).is_attention_output(node);
}

}  // namespace wrapq::exporting
