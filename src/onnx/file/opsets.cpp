#include "onnx/file/opsets.h"

#include <onnx/shape_inference/implementation.h>
#include <onnx/version_converter/convert.h>

#include <algorithm>
#include <ranges>

#include "onnx/file/normalize.h"
#include "onnx/tidy.h"
#include "wrapq/core/error.h"

namespace wrapq::exporting {
namespace {

std::pair<int64_t, int64_t> ir_versions_for(int64_t opset) {
  if (opset > 22) return {11, 13};
  return {opset < 13 ? 4 : opset < 21 ? 7 : 10, 10};
}

/// Gives inference a standard op of the same type and shape in place of each of the runtime's packed
/// products.
void unpack_products(onnx::GraphProto& top) {
  for (auto* part : all_graphs(top)) {
    for (Node& node : *part->mutable_node()) {
      if (node.op_type() != "MatMulNBits" && node.op_type() != "MatMulBnb4") continue;
      const Name weight = node.output(0) + ".weight";
      describe_value(weight, onnx::TensorProto::FLOAT,
                     {int_attribute(node, "K", 0), int_attribute(node, "N", 0)}, *top.add_input());
      const Name x = input_of(node, 0);
      node.clear_input();
      node.add_input(x);
      node.add_input(weight);
      node.clear_attribute();
      node.clear_domain();
      node.set_op_type("MatMul");
    }
  }
}

/// The model as ONNX's own tools take it, with inputs in place of its large constants.
onnx::ModelProto without_weights(Graph graph) {
  copy_constants_into_subgraphs(graph);
  for (const auto& [name, constant] : graph.constants) {
    if (raw_size(constant) < kLeastLargeBytes) {
      *graph.proto.add_initializer() = whole_tensor(name, constant);
    } else {
      describe_value(name, constant.type, {constant.dims.begin(), constant.dims.end()},
                     *graph.proto.add_input());
    }
  }
  // The shapes that a file states are often stale, and one that is ends all inference.
  const auto forget_shapes = [](auto& values) {
    for (auto& value : values) {
      if (value.type().has_tensor_type()) value.mutable_type()->mutable_tensor_type()->clear_shape();
    }
  };
  for (auto* part : all_graphs(graph.proto)) {
    erase_messages(*part->mutable_value_info(),
                   [&](const auto& value) { return graph.constants.contains(value.name()); });
    forget_shapes(*part->mutable_value_info());
  }
  forget_shapes(*graph.proto.mutable_output());
  graph.header.mutable_graph()->Swap(&graph.proto);
  // Before this version every initializer had to be an input.
  graph.header.set_ir_version(std::max<int64_t>(graph.header.ir_version(), 4));
  return std::move(graph.header);
}

bool keeps_rank(const Node& node) {
  return is_op(&node, {"Transpose", "Cast", "Concat", "Slice", "Split", "Softmax", "LayerNormalization",
                       "RMSNormalization", "Relu", "Gelu", "Erf", "Tanh", "Sigmoid", "Sqrt", "Neg", "IsNaN",
                       "Clip", "Dropout"}) ||
         (is_op(&node, {"ReduceMean"}) && int_attribute(node, "keepdims", 1) != 0);
}

/// ONNX's inference gives up at a Reshape to a computed shape, though the number of axes is plain to see.
void complete_ranks(const Graph& graph, ValueTypes& types) {
  constexpr int64_t kMostAxes = 16;
  const auto rank = [&](const Name& name) {
    return types[name].has_shape() ? types[name].shape().dim_size() : -1;
  };
  const auto length = [&](const Name& name) -> int64_t {
    return rank(name) == 1 && types[name].shape().dim(0).has_dim_value()
               ? types[name].shape().dim(0).dim_value()
               : -1;
  };
  for_each_node(graph.proto.node(), [&](const Node& node) {
    if (node.input().empty()) return;
    const Name& first = node.input(0);
    int64_t axes = -1;
    std::optional<int64_t> size;
    if (is_op(&node, {"Reshape"})) {
      axes = length(input_of(node, 1));
    } else if (is_op(&node, {"Unsqueeze"}) && rank(first) >= 0 && length(input_of(node, 1)) >= 0) {
      axes = rank(first) + length(input_of(node, 1));
      if (axes == 1) size = 1;
    } else if (is_op(&node, {"Gather"}) && rank(first) > 0 && rank(input_of(node, 1)) >= 0) {
      axes = rank(first) + rank(input_of(node, 1)) - 1;
    } else if (is_op(&node, {"Add", "Sub", "Mul", "Div", "Pow", "Where", "Max", "Min", "Sum", "MatMul"})) {
      const auto [least, most] = std::ranges::minmax(node.input() | std::views::transform(rank));
      axes = least < (node.op_type() == "MatMul" ? 2 : 0) ? -1 : most;
    } else if (keeps_rank(node)) {
      axes = rank(first);
    }
    if (is_op(&node, {"Concat"}) && std::ranges::min(node.input() | std::views::transform(length)) >= 0) {
      size = 0;
      for (const Name& part : node.input()) *size += length(part);
    }
    auto& type = types[node.output(0)];
    if (axes > kMostAxes || axes < 0 || (type.has_shape() && !size)) return;
    type.mutable_shape()->Clear();
    for (int64_t axis = 0; axis < axes; ++axis) type.mutable_shape()->add_dim();
    if (size && axes == 1) type.mutable_shape()->mutable_dim(0)->set_dim_value(*size);
  });
}

}  // namespace

int64_t opset_of(const onnx::ModelProto& model) {
  for (const auto& opset : model.opset_import()) {
    if (opset.domain().empty()) return opset.version();
  }
  return 0;
}

bool has_fixed_shape(const onnx::TypeProto_Tensor& type) {
  return type.has_shape() &&
         std::ranges::all_of(type.shape().dim(), [](const auto& dim) { return dim.has_dim_value(); });
}

ValueTypes infer_types(const Graph& graph) {
  onnx::ModelProto model = without_weights(graph);
  unpack_products(*model.mutable_graph());
  try {
    onnx::shape_inference::InferShapes(model, onnx::OpSchemaRegistry::Instance(),
                                       onnx::ShapeInferenceOptions(false, 0, /*data_prop_val=*/true));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): what it found until then still holds
  }
  ValueTypes types;
  for (const auto* part : all_graphs(*model.mutable_graph())) {
    for (const auto* values : {&part->input(), &part->value_info(), &part->output()}) {
      for (const auto& value : *values) types[value.name()] = value.type().tensor_type();
    }
  }
  for (const auto& [name, constant] : graph.constants) {
    onnx::ValueInfoProto value;
    describe_value(name, constant.type, {constant.dims.begin(), constant.dims.end()}, value);
    types[name] = value.type().tensor_type();
  }
  complete_ranks(graph, types);
  return types;
}

void bound_opset(Graph& graph, int64_t least, int64_t most) {
  const int64_t present = opset_of(graph.header);
  const int64_t wanted = std::max(most > 0 ? std::min(present, most) : present, least);
  if (present == 0) return;
  // A runtime refuses a newer IR than it knows, even if the file uses nothing of it.
  const auto [oldest_ir, newest_ir] = ir_versions_for(wanted);
  graph.header.set_ir_version(std::clamp(graph.header.ir_version(), oldest_ir, newest_ir));
  if (wanted == present) return;
  onnx::ModelProto raised;
  try {
    raised = onnx::version_conversion::ConvertVersion(without_weights(graph), static_cast<int>(wanted));
  } catch (const std::exception& error) {
    const std::string_view message = error.what();
    fail(
        "its opset is {}, and ONNX cannot convert it to {}, which this needs. Export the model at that "
        "opset: {}",
        present, wanted, message.substr(0, message.find('\n')));
  }
  onnx::GraphProto& converted = *raised.mutable_graph();
  graph.proto.mutable_node()->Swap(converted.mutable_node());
  graph.proto.clear_initializer();
  for (auto& tensor : *converted.mutable_initializer()) {
    if (!graph.constants.contains(tensor.name())) *graph.proto.add_initializer() = std::move(tensor);
  }
  for (auto& opset : *graph.header.mutable_opset_import()) {
    if (opset.domain().empty()) opset.set_version(wanted);
  }
  StoredTensors none({});
  normalize(graph, none);
}

}  // namespace wrapq::exporting
