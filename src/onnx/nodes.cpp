#include "onnx/nodes.h"

#include <algorithm>

namespace wrapq::exporting {

bool is_op(const Node* node, std::initializer_list<std::string_view> ops) {
  return node != nullptr && node->domain().empty() && std::ranges::find(ops, node->op_type()) != ops.end();
}

const Name& input_of(const Node& node, int index) {
  static const Name none;
  return index < node.input_size() ? node.input(index) : none;
}

const onnx::AttributeProto* find_attribute(const Node& node, std::string_view name) {
  for (const auto& attribute : node.attribute()) {
    if (attribute.name() == name) return &attribute;
  }
  return nullptr;
}

int64_t int_attribute(const Node& node, std::string_view name, int64_t usual) {
  const auto* attribute = find_attribute(node, name);
  return attribute != nullptr ? attribute->i() : usual;
}

float float_attribute(const Node& node, std::string_view name, float usual) {
  const auto* attribute = find_attribute(node, name);
  return attribute != nullptr ? attribute->f() : usual;
}

Ints ints_attribute(const Node& node, std::string_view name, Ints usual) {
  const auto* attribute = find_attribute(node, name);
  return attribute != nullptr ? Ints(attribute->ints().begin(), attribute->ints().end()) : std::move(usual);
}

std::vector<onnx::GraphProto*> subgraphs_of(Node& node) {
  std::vector<onnx::GraphProto*> graphs;
  for (auto& attribute : *node.mutable_attribute()) {
    if (attribute.has_g()) graphs.push_back(attribute.mutable_g());
    for (auto& graph : *attribute.mutable_graphs()) graphs.push_back(&graph);
  }
  return graphs;
}

std::vector<const onnx::GraphProto*> subgraphs_of(const Node& node) {
  const auto graphs = subgraphs_of(const_cast<Node&>(node));
  return {graphs.begin(), graphs.end()};
}

std::vector<onnx::GraphProto*> all_graphs(onnx::GraphProto& graph) {
  std::vector graphs{&graph};
  for (size_t i = 0; i < graphs.size(); ++i) {
    for (Node& node : *graphs[i]->mutable_node()) {
      for (auto* inner : subgraphs_of(node)) graphs.push_back(inner);
    }
  }
  return graphs;
}

std::vector<onnx::GraphProto*> innermost_first(onnx::GraphProto& graph) {
  auto graphs = all_graphs(graph);
  std::ranges::reverse(graphs);
  return graphs;
}

void for_each_node(const Nodes& nodes, const std::function<void(const Node&)>& visit) {
  for (const Node& node : nodes) {
    for (const auto* inner : subgraphs_of(node)) for_each_node(inner->node(), visit);
    visit(node);
  }
}

std::vector<Name> values_read_by(const Node& node) {
  std::vector<Name> names(node.input().begin(), node.input().end());
  for (const auto* inner : subgraphs_of(node)) {
    for (const auto& output : inner->output()) names.push_back(output.name());
    for (const Node& member : inner->node()) {
      for (Name& name : values_read_by(member)) names.push_back(std::move(name));
    }
  }
  std::erase(names, "");
  return names;
}

const Name& renamed(const Renames& new_names, const Name& name) {
  const auto found = new_names.find(name);
  return found == new_names.end() ? name : found->second;
}

void rename_values(onnx::GraphProto& graph, const Renames& new_names) {
  if (new_names.empty()) return;
  const auto rename = [&](Name& name) { name = renamed(new_names, name); };
  for (auto* part : all_graphs(graph)) {
    for (auto* values : {part->mutable_input(), part->mutable_output(), part->mutable_value_info()}) {
      for (auto& value : *values) rename(*value.mutable_name());
    }
    for (auto& tensor : *part->mutable_initializer()) rename(*tensor.mutable_name());
    for (auto& node : *part->mutable_node()) {
      std::ranges::for_each(*node.mutable_input(), rename);
      std::ranges::for_each(*node.mutable_output(), rename);
    }
  }
}

Index::Index(const Nodes& top) { add(top); }

void Index::add(const Nodes& siblings) {
  for (const Node& node : siblings) {
    for (const auto* inner : subgraphs_of(node)) add(inner->node());
    nodes.push_back(&node);
    siblings_[&node] = &siblings;
    for (const Name& output : node.output()) {
      if (!output.empty()) producers_[output] = &node;
    }
    if (is_op(&node, {"Shape", "Size"})) continue;
    for (const Name& input : node.input()) readers_[input].push_back(&node);
  }
}

const Node* Index::producer(const Name& name, std::string_view op) const {
  const auto found = producers_.find(name);
  return found != producers_.end() && (op.empty() || is_op(found->second, {op})) ? found->second : nullptr;
}

const std::vector<const Node*>& Index::readers(const Name& name) const {
  static const std::vector<const Node*> none;
  const auto found = readers_.find(name);
  return found == readers_.end() ? none : found->second;
}

const Node* Index::sole_reader(const Name& name) const {
  const auto& all = readers(name);
  const Node* maker = producer(name);
  return all.size() == 1 && maker != nullptr && siblings_.at(maker) == siblings_.at(all[0]) ? all[0]
                                                                                            : nullptr;
}

}  // namespace wrapq::exporting
