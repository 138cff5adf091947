#include "onnx/tidy.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

namespace wrapq::exporting {
namespace {

void prune(Graph& graph) {
  std::unordered_set<Name> needed;
  for (const auto& output : graph.proto.output()) needed.insert(output.name());
  const auto is_needed = [&](const Node& node) {
    return std::ranges::any_of(node.output(), [&](const Name& name) { return needed.contains(name); });
  };
  Nodes nodes = graph.take_nodes();
  for (const auto& node : std::views::reverse(nodes)) {
    if (is_needed(node)) needed.insert(node.input().begin(), node.input().end());
  }
  for (auto& node : nodes) {
    if (is_needed(node)) *graph.proto.add_node() = std::move(node);
  }
  std::erase_if(graph.constants, [&](const auto& entry) { return !needed.contains(entry.first); });
}

void rename_values(Graph& graph, const std::unordered_map<Name, Name>& new_names) {
  const auto rename = [&](Name& name) {
    if (const auto found = new_names.find(name); found != new_names.end()) name = found->second;
  };
  for (auto& node : *graph.proto.mutable_node()) {
    std::ranges::for_each(*node.mutable_input(), rename);
    std::ranges::for_each(*node.mutable_output(), rename);
  }
}

bool transposes_a_stored_matrix(const Graph& graph, const Node& node) {
  if (node.op_type() != "Transpose") return false;
  const auto& order = node.attribute(0).ints();
  return order.size() == 2 && order[0] == 1 && graph.constants.contains(node.input(0));
}

void fold_transposes(Graph& graph) {
  std::unordered_map<Name, int> readers;
  for (const auto& node : graph.proto.node()) {
    for (const auto& input : node.input()) ++readers[input];
  }
  std::unordered_map<Name, Name> folded;
  for (auto& node : graph.take_nodes()) {
    if (transposes_a_stored_matrix(graph, node) && readers[node.input(0)] == 1) {
      auto& matrix = graph.constants.at(node.input(0));
      std::swap(matrix.dims[0], matrix.dims[1]);
      matrix.load = [load = matrix.load] { return load().t(); };
      folded[node.output(0)] = node.input(0);
    } else {
      *graph.proto.add_node() = std::move(node);
    }
  }
  rename_values(graph, folded);
}

/// Every Identity stands before an output. One that stayed would copy the whole KV cache at each step.
void name_outputs(Graph& graph) {
  std::unordered_set<Name> computed;
  std::unordered_map<Name, Name> outputs;
  for (auto& node : graph.take_nodes()) {
    if (node.op_type() == "Identity" && computed.erase(node.input(0)) > 0) {
      outputs[node.input(0)] = node.output(0);
    } else {
      computed.insert(node.output().begin(), node.output().end());
      *graph.proto.add_node() = std::move(node);
    }
  }
  rename_values(graph, outputs);
}

}  // namespace

void tidy(Graph& graph) {
  prune(graph);
  fold_transposes(graph);
  name_outputs(graph);
}

}  // namespace wrapq::exporting
