#pragma once

#include <onnx/onnx-ml.pb.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "wrapq/core/site.h"

namespace wrapq::exporting {

/// A value in a graph. A node's first output is named after the node.
using Name = std::string;
using Ints = std::vector<int64_t>;
using DataType = onnx::TensorProto::DataType;
using Node = onnx::NodeProto;
using Nodes = google::protobuf::RepeatedPtrField<Node>;

/// The node that stands where a site rounds, until the graph is lowered.
inline constexpr const char* kMarker = "Marker";

/// The type that a tensor has in the file. Every ordinary float type is float32.
DataType data_type(at::ScalarType type);

inline bool is_nibble(DataType type) {
  return type == onnx::TensorProto::INT4 || type == onnx::TensorProto::UINT4;
}

/// An initializer whose values are made only while it is written.
struct Constant {
  DataType type;
  Ints dims;
  /// Gives one value an element, in any layout. The writer converts them to `type`.
  std::function<Tensor()> load;
};

struct Attribute {
  std::string name;
  std::variant<int64_t, float, std::string, Ints> value;
};

/// A size, or the name of a dynamic one.
using Dim = std::variant<int64_t, std::string>;

/// An ONNX graph whose initializers are kept beside it, and the means to build one.
class Graph {
 public:
  /// Appends a node, unless an equal one is already there, and returns its first output.
  Name add(const std::string& op, const std::vector<Name>& inputs,
           const std::vector<Attribute>& attributes = {}, int outputs = 1);
  /// The name of a later output of the node that `add` named `first`.
  static Name output(const Name& first, int index);
  Name cast(const Name& x, DataType type) { return add("Cast", {x}, {{"to", int64_t{type}}}); }
  Name mark(const Name& x, const Site& site);
  const Site& site_of(const Node& marker) const;

  /// Adds a constant, unless there already is one of that name.
  Name constant(const Name& name, Constant constant);
  Name constant(const Name& name, const Tensor& values, DataType type);
  Name ints(const Ints& values);
  Name scalar(const at::Scalar& value, at::ScalarType type = at::kFloat);

  void add_input(const Name& name, at::ScalarType type, const std::vector<Dim>& dims);
  void add_output(const Name& name, const Name& value, at::ScalarType type, const std::vector<Dim>& dims);

  /// Removes all nodes, for a pass that puts them back or replaces them.
  Nodes take_nodes();
  /// `stem`, numbered if it has been used.
  Name fresh(const std::string& stem);

  onnx::GraphProto proto;
  std::map<Name, Constant> constants;
  /// The module path that new nodes are named under.
  std::string scope;

 private:
  std::map<std::string, const Site*> sites_;
  std::unordered_map<std::string, Name> known_nodes_;
  std::unordered_map<std::string, int> uses_of_stem_;
};

/// A dotted name without its last part.
std::string parent_path(const std::string& name);

}  // namespace wrapq::exporting
