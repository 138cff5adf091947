#include "onnx/tidy.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

namespace wrapq::exporting {
namespace {

using onnx::GraphProto;

void prune_nodes(GraphProto& part, std::unordered_set<Name>& needed) {
  for (const auto& output : part.output()) needed.insert(output.name());
  const auto is_needed = [&](const Node& node) {
    return std::ranges::any_of(node.output(),
                               [&](const Name& name) { return !name.empty() && needed.contains(name); });
  };
  for (auto& node : std::views::reverse(*part.mutable_node())) {
    if (!is_needed(node)) continue;
    needed.insert(node.input().begin(), node.input().end());
    for (GraphProto* inner : subgraphs_of(node)) prune_nodes(*inner, needed);
  }
  erase_messages(*part.mutable_node(), [&](const Node& node) { return !is_needed(node); });
}

void prune(Graph& graph) {
  std::unordered_set<Name> needed;
  prune_nodes(graph.proto, needed);
  std::erase_if(graph.constants, [&](const auto& entry) { return !needed.contains(entry.first); });
}

bool transposes_a_stored_matrix(const Graph& graph, const Node& node) {
  return is_op(&node, {"Transpose"}) && ints_attribute(node, "perm") == Ints{1, 0} &&
         graph.constants.contains(input_of(node, 0)) && graph.constants.at(node.input(0)).dims.size() == 2;
}

void fold_transposes(Graph& graph) {
  std::unordered_set<Name> read_plainly;
  for_each_node(graph.proto.node(), [&](const Node& node) {
    if (!transposes_a_stored_matrix(graph, node))
      read_plainly.insert(node.input().begin(), node.input().end());
  });
  Renames folded;
  for (GraphProto* part : innermost_first(graph.proto)) {
    erase_messages(*part->mutable_node(), [&](const Node& node) {
      if (!transposes_a_stored_matrix(graph, node) || read_plainly.contains(node.input(0))) return false;
      folded[node.output(0)] = node.input(0);
      return true;
    });
  }
  for (const auto& entry : folded) {
    if (!read_plainly.insert(entry.second).second) continue;
    auto& matrix = graph.constants.at(entry.second);
    std::swap(matrix.dims[0], matrix.dims[1]);
    matrix.load = [load = matrix.load] { return load().t(); };
  }
  rename_values(graph.proto, folded);
}

/// Every Identity stands before an output. One that stayed would copy the whole KV cache at each step.
void name_outputs(Graph& graph) {
  Renames outputs;
  for (GraphProto* part : innermost_first(graph.proto)) {
    std::unordered_set<Name> computed;
    erase_messages(*part->mutable_node(), [&](const Node& node) {
      if (!is_op(&node, {"Identity"}) || computed.erase(node.input(0)) == 0) {
        computed.insert(node.output().begin(), node.output().end());
        return false;
      }
      outputs[node.input(0)] = node.output(0);
      return true;
    });
  }
  rename_values(graph.proto, outputs);
}

}  // namespace

void copy_constants_into_subgraphs(Graph& graph) {
  for (GraphProto* part : all_graphs(graph.proto) | std::views::drop(1)) {
    Renames copies;
    for (Node& node : *part->mutable_node()) {
      for (int i = 0; i < node.input_size(); ++i) {
        const auto found = graph.constants.find(node.input(i));
        const bool is_scaling = i > 0 && is_op(&node, {"QuantizeLinear", "DequantizeLinear"});
        if (found == graph.constants.end() || (!is_scaling && raw_size(found->second) >= kLeastLargeBytes))
          continue;
        const auto [copy, is_new] = copies.try_emplace(found->first);
        if (is_new)
          *part->add_initializer() = whole_tensor(copy->second = graph.fresh(found->first), found->second);
        node.set_input(i, copy->second);
      }
    }
  }
}

void drop_unused(Graph& graph) {
  prune(graph);
  fold_transposes(graph);
}

void tidy(Graph& graph) {
  drop_unused(graph);
  for (GraphProto* part : all_graphs(graph.proto)) part->clear_value_info();
  name_outputs(graph);
  copy_constants_into_subgraphs(graph);
  prune(graph);
}

}  // namespace wrapq::exporting
