// Reads back from a finished file which nodes take dequantized operands.
#include "onnx/file/reader.h"
#include "wrapq/onnx/model.h"

namespace wrapq {
namespace {

using exporting::input_of;
using exporting::is_op;
using exporting::Name;
using exporting::Node;
using onnx::TensorProto;

class CodeTypes {
 public:
  explicit CodeTypes(const exporting::Graph& graph) : graph_(graph), index(graph.proto.node()) {}

  /// Whether the node only hands a dequantized tensor on to the one that uses it.
  bool hands_on(const Node* node) const {
    return (is_op(node, {"Sum"}) && node->input_size() == 1) || is_op(node, {"Cast", "Identity"}) ||
           (is_op(node, {"Transpose"}) && is_stored(input_of(*node, 0)));
  }

  /// The DQ that `value` comes from.
  const Node* dequantizer(const Name& value) const {
    const Node* node = index.producer(value);
    while (hands_on(node)) node = index.producer(input_of(*node, 0));
    return node != nullptr && node->op_type() == "DequantizeLinear" ? node : nullptr;
  }

  /// The constant that `value` is a form of, or null.
  const exporting::Constant* constant_behind(Name value) const {
    while (const Node* node = index.producer(value)) {
      const bool keeps =
          is_op(node, {"Transpose", "Cast", "Slice", "Sum"}) || node->op_type().ends_with("uantizeLinear");
      if (!keeps || (node->op_type() == "Sum" && node->input_size() != 1)) return nullptr;
      value = input_of(*node, 0);
    }
    return graph_.constants.contains(value) ? &graph_.constants.at(value) : nullptr;
  }

  bool is_stored(const Name& value) const { return constant_behind(value) != nullptr; }

  /// The type of the codes that `value` is dequantized from. Empty if it is not.
  std::string of(const Name& value) const {
    const Node* node = dequantizer(value);
    if (node == nullptr) return "";
    const Node* rounding = index.producer(input_of(*node, 0));
    const bool is_rounded_here = rounding != nullptr && rounding->op_type().ends_with("uantizeLinear");
    const auto* stored = constant_behind(input_of(*node, is_rounded_here || !is_stored(value) ? 2 : 0));
    if (stored != nullptr) return name_of(stored->type);
    return name_of(is_rounded_here ? exporting::int_attribute(*rounding, "output_dtype", TensorProto::UINT8)
                                   : int64_t{TensorProto::UINT8});
  }

  /// The type of a table that `node` gathers codes from.
  std::string of_table(const Node& node) const {
    const auto* table = is_op(&node, {"Gather"}) ? constant_behind(input_of(node, 0)) : nullptr;
    if (table == nullptr || table->dims.size() != 2) return "";
    const auto type = exporting::element_type(table->type);
    const bool is_narrow = type && *type != at::kBool && c10::elementSize(*type) == 1;
    return is_narrow ? name_of(table->type) : "";
  }

 private:
  static std::string name_of(int64_t type) {
    return TensorProto::DataType_Name(static_cast<TensorProto::DataType>(type));
  }

  const exporting::Graph& graph_;

 public:
  exporting::Index index;
};

}  // namespace

std::vector<QuantizedNode> quantized_nodes(const std::filesystem::path& path) {
  const exporting::Source source = exporting::read_model(path);
  const CodeTypes types(source.graph);
  std::vector<QuantizedNode> found;
  for (const Node* node : types.index.nodes) {
    if (types.hands_on(node) || node->op_type().ends_with("uantizeLinear") || is_op(node, {"Shape"}))
      continue;
    QuantizedNode entry{node->name(), node->op_type(), "", types.of_table(*node),
                        types.of(input_of(*node, 2))};
    for (const Name& input : {input_of(*node, 1), input_of(*node, 0)}) {
      if (std::string type = types.of(input); !type.empty())
        (types.is_stored(input) ? entry.weights : entry.activation) = std::move(type);
    }
    if (!entry.activation.empty() || !entry.weights.empty()) found.push_back(std::move(entry));
  }
  return found;
}

}  // namespace wrapq
