#include "onnx/file/normalize.h"

#include <algorithm>
#include <queue>
#include <set>
#include <unordered_set>

#include "wrapq/core/error.h"

namespace wrapq::exporting {
namespace {

using onnx::GraphProto;
using onnx::TensorProto;
using Names = std::unordered_set<Name>;

/// Ordered, so that new names do not depend on a hash.
std::set<Name> names_defined_in(const GraphProto& graph) {
  std::set<Name> names;
  for (const auto& input : graph.input()) names.insert(input.name());
  for (const auto& tensor : graph.initializer()) names.insert(tensor.name());
  for (const auto& tensor : graph.sparse_initializer()) names.insert(tensor.values().name());
  for (const Node& node : graph.node()) {
    if (node.output().empty()) fail("the node '{}' has no output.", node.name());
    for (const Name& output : node.output()) {
      if (!output.empty() && !names.insert(output).second) fail("the value '{}' is made twice.", output);
    }
  }
  return names;
}

void make_values_unique(Graph& graph, GraphProto& part, Names& defined) {
  Renames renames;
  for (const Name& name : names_defined_in(part)) {
    if (!defined.insert(name).second) defined.insert(renames[name] = graph.fresh(name));
  }
  // Inner graphs go first, so that a name which hides an outer one is gone before that changes.
  for (Node& node : *part.mutable_node()) {
    for (auto* inner : subgraphs_of(node)) make_values_unique(graph, *inner, defined);
  }
  rename_values(part, renames);
}

void name_uniquely(Graph& graph) {
  Names defined;
  for (const auto& entry : graph.constants) defined.insert(entry.first);
  for (const GraphProto* part : all_graphs(graph.proto)) {
    for (const Name& name : names_defined_in(*part)) graph.reserve(name);
    for (const Node& node : part->node()) graph.reserve(node.name());
  }
  make_values_unique(graph, graph.proto, defined);
  Names nodes{""};
  for (GraphProto* part : all_graphs(graph.proto)) {
    for (Node& node : *part->mutable_node()) {
      if (node.domain() == "ai.onnx") node.clear_domain();
      if (!nodes.insert(node.name()).second)
        node.set_name(graph.fresh(node.name().empty() ? node.op_type() : node.name()));
      for (const Name& input : node.input()) {
        if (!input.empty() && !defined.contains(input))
          fail("the node '{}' reads '{}', which nothing makes.", node.name(), input);
      }
    }
    for (const auto& output : part->output()) {
      if (!defined.contains(output.name())) fail("nothing makes the output '{}'.", output.name());
    }
  }
}

/// Keeps the order wherever it is already right.
void sort_nodes(GraphProto& part) {
  std::unordered_map<Name, int> makers;
  for (int i = 0; i < part.node_size(); ++i) {
    for (const Name& output : part.node(i).output()) makers[output] = i;
  }
  std::vector<std::vector<int>> followers(part.node_size());
  std::vector<int> waiting(part.node_size());
  std::priority_queue<int, std::vector<int>, std::greater<>> ready;
  for (int i = 0; i < part.node_size(); ++i) {
    for (const Name& name : values_read_by(part.node(i))) {
      if (!makers.contains(name)) continue;
      followers[makers[name]].push_back(i);
      ++waiting[i];
    }
    if (waiting[i] == 0) ready.push(i);
  }
  Nodes sorted;
  while (!ready.empty()) {
    const int next = ready.top();
    ready.pop();
    *sorted.Add() = std::move(*part.mutable_node(next));
    for (const int follower : followers[next]) {
      if (--waiting[follower] == 0) ready.push(follower);
    }
  }
  if (sorted.size() != part.node_size()) fail("its nodes form a cycle.");
  part.mutable_node()->Swap(&sorted);
}

/// Moves a Constant node's numbers into a tensor. Returns false for its other forms.
bool move_to_tensor(onnx::AttributeProto& value, TensorProto& tensor) {
  if (value.name() == "value") {
    tensor.Swap(value.mutable_t());
  } else if (value.name() == "value_float" || value.name() == "value_floats") {
    tensor.set_data_type(TensorProto::FLOAT);
    *tensor.mutable_float_data() = value.floats();
    value.name().ends_with('s') ? tensor.add_dims(value.floats_size()) : tensor.add_float_data(value.f());
  } else if (value.name() == "value_int" || value.name() == "value_ints") {
    tensor.set_data_type(TensorProto::INT64);
    *tensor.mutable_int64_data() = value.ints();
    value.name().ends_with('s') ? tensor.add_dims(value.ints_size()) : tensor.add_int64_data(value.i());
  } else {
    return false;
  }
  return true;
}

void embed_sparse(onnx::SparseTensorProto& tensor, StoredTensors& tensors) {
  tensors.embed(*tensor.mutable_values());
  tensors.embed(*tensor.mutable_indices());
}

/// No path of the source's may stay in the graph, where a runtime would follow it.
void embed_attributes(Node& node, StoredTensors& tensors) {
  for (auto& attribute : *node.mutable_attribute()) {
    if (attribute.has_t()) tensors.embed(*attribute.mutable_t());
    for (auto& tensor : *attribute.mutable_tensors()) tensors.embed(tensor);
    if (attribute.has_sparse_tensor()) embed_sparse(*attribute.mutable_sparse_tensor(), tensors);
    for (auto& tensor : *attribute.mutable_sparse_tensors()) embed_sparse(tensor, tensors);
  }
}

void hoist_constants(Graph& graph, GraphProto& part, StoredTensors& tensors) {
  erase_messages(*part.mutable_node(), [&](Node& node) {
    TensorProto tensor;
    if (!is_op(&node, {"Constant"}) || node.attribute_size() != 1 ||
        !move_to_tensor(*node.mutable_attribute(0), tensor)) {
      embed_attributes(node, tensors);
      return false;
    }
    tensor.set_name(node.output(0));
    *part.add_initializer() = std::move(tensor);
    return true;
  });
  for (auto& tensor : *part.mutable_sparse_initializer()) embed_sparse(tensor, tensors);
  Names stored;
  erase_messages(*part.mutable_initializer(), [&](TensorProto& tensor) {
    stored.insert(tensor.name());
    std::optional<Constant> constant = tensors.take(tensor);
    if (constant) graph.constants.insert_or_assign(tensor.name(), std::move(*constant));
    return constant.has_value();
  });
  erase_messages(*part.mutable_input(), [&](const auto& input) { return stored.contains(input.name()); });
}

void remove_identities(Graph& graph) {
  Renames sources;
  for_each_node(graph.proto.node(), [&](const Node& node) {
    if (is_op(&node, {"Identity"})) sources[node.output(0)] = renamed(sources, input_of(node, 0));
  });
  for (GraphProto* part : innermost_first(graph.proto))
    erase_messages(*part->mutable_node(), [](const Node& node) { return is_op(&node, {"Identity"}); });
  rename_values(graph.proto, sources);
}

/// Each pass can then replace a value without a thought for the outputs.
void separate_outputs(Graph& graph) {
  const auto outputs = graph.proto.output();
  remove_identities(graph);
  Names inputs;
  for (const auto& input : graph.proto.input()) inputs.insert(input.name());
  Renames inner_names;
  for (const auto& output : outputs) {
    if (!inputs.contains(output.name())) inner_names[output.name()] = graph.fresh(output.name() + "/value");
  }
  rename_values(graph.proto, inner_names);
  for (const auto& [name, inner] : inner_names) {
    if (auto constant = graph.constants.extract(name)) graph.constants.emplace(inner, constant.mapped());
  }
  for (GraphProto* part : all_graphs(graph.proto)) {
    Names done;
    for (int i = 0; i < part->output_size(); ++i) {
      const Name value = part->output(i).name();
      const Name name = part == &graph.proto ? outputs[i].name() : graph.fresh(value + "/output");
      if (name != value && done.insert(name).second)
        graph.within(*part, [&] { graph.add_identity(value, name); });
      part->mutable_output(i)->set_name(name);
    }
  }
}

}  // namespace

void normalize(Graph& graph, StoredTensors& tensors) {
  name_uniquely(graph);
  for (GraphProto* part : innermost_first(graph.proto)) {
    hoist_constants(graph, *part, tensors);
    sort_nodes(*part);
  }
  separate_outputs(graph);
  graph.proto.clear_quantization_annotation();
}

}  // namespace wrapq::exporting
