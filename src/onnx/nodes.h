#pragma once

#include <onnx/onnx-ml.pb.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace wrapq::exporting {

/// A value in a graph.
using Name = std::string;
using Ints = std::vector<int64_t>;
using DataType = onnx::TensorProto::DataType;
using Node = onnx::NodeProto;
using Nodes = google::protobuf::RepeatedPtrField<Node>;
using Renames = std::unordered_map<Name, Name>;

/// Whether `node` is one of these standard ops. It may be null.
bool is_op(const Node* node, std::initializer_list<std::string_view> ops);
/// Empty for an input that is left out.
const Name& input_of(const Node& node, int index);

const onnx::AttributeProto* find_attribute(const Node& node, std::string_view name);
int64_t int_attribute(const Node& node, std::string_view name, int64_t usual);
float float_attribute(const Node& node, std::string_view name, float usual);
Ints ints_attribute(const Node& node, std::string_view name, Ints usual = {});

std::vector<onnx::GraphProto*> subgraphs_of(Node& node);
std::vector<const onnx::GraphProto*> subgraphs_of(const Node& node);
/// `graph` and every graph in it, the outer ones first.
std::vector<onnx::GraphProto*> all_graphs(onnx::GraphProto& graph);
/// The same the other way round, for a pass that moves nodes and so their subgraphs.
std::vector<onnx::GraphProto*> innermost_first(onnx::GraphProto& graph);
/// Visits the nodes at every depth, in the order in which they finish.
void for_each_node(const Nodes& nodes, const std::function<void(const Node&)>& visit);
/// The node's inputs, and all that the nodes of its subgraphs read.
std::vector<Name> values_read_by(const Node& node);

/// Changes the names wherever they stand, in subgraphs too.
void rename_values(onnx::GraphProto& graph, const Renames& new_names);
const Name& renamed(const Renames& new_names, const Name& name);

/// Keeps the order of the rest.
template <class Messages, class Predicate>
void erase_messages(Messages& messages, const Predicate& unwanted) {
  Messages kept;
  for (auto& message : messages) {
    if (!unwanted(message)) *kept.Add() = std::move(message);
  }
  messages.Swap(&kept);
}

/// Who makes and who reads each value, at any depth. Names must be unique across subgraphs.
class Index {
 public:
  explicit Index(const Nodes& top);

  /// The node that makes `name`, if it is an `op` or none is given.
  const Node* producer(const Name& name, std::string_view op = {}) const;
  /// A node that reads the value twice is listed twice. Those that read only its shape are not.
  const std::vector<const Node*>& readers(const Name& name) const;
  /// The only reader of `name`, if it stands in the same graph as the producer.
  const Node* sole_reader(const Name& name) const;

  /// In the order in which they finish.
  std::vector<const Node*> nodes;

 private:
  void add(const Nodes& siblings);

  std::unordered_map<Name, const Node*> producers_;
  std::unordered_map<Name, std::vector<const Node*>> readers_;
  std::unordered_map<const Node*, const Nodes*> siblings_;
};

}  // namespace wrapq::exporting
