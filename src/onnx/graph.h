#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <variant>
#include <vector>

#include "onnx/constants.h"
#include "wrapq/core/site.h"

namespace wrapq::exporting {

/// The node that stands where a site rounds, until the graph is lowered.
inline constexpr const char* kMarker = "Marker";

/// Of ONNX Runtime's own ops.
inline constexpr const char* kRuntimeDomain = "com.microsoft";
inline constexpr const char* kTensorRtDomain = "trt";

/// The type that a tensor has in the file. Every ordinary float type is float32.
DataType data_type(at::ScalarType type);

struct Attribute {
  std::string name;
  std::variant<int64_t, float, std::string, Ints> value;
};

/// A size, or the name of a dynamic one.
using Dim = std::variant<int64_t, std::string>;

void describe_value(const Name& name, DataType type, const std::vector<Dim>& dims,
                    onnx::ValueInfoProto& proto);

/// That of a graph which wrapq builds.
onnx::ModelProto own_header();

/// An ONNX graph whose initializers are kept beside it, and the means to build one.
class Graph {
 public:
  /// Appends a node, unless an equal one is already there, and returns its first output, which has its name.
  Name add(const std::string& op, const std::vector<Name>& inputs,
           const std::vector<Attribute>& attributes = {}, int outputs = 1);
  /// The name of a later output of the node that `add` named `first`.
  static Name output(const Name& first, int index);
  Name cast(const Name& x, DataType type) { return add("Cast", {x}, {{"to", int64_t{type}}}); }
  /// `x`, which is of `type`, as float32.
  Name widen(const Name& x, DataType type);
  /// The float32 `x` as `type`: what it was widened from, if it was.
  Name narrow(const Name& x, DataType type);
  bool was_widened(const Name& x, DataType type) const;
  void add_identity(const Name& value, const Name& output);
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
  /// While `work` runs, the nodes that are taken and added are those of `subgraph`.
  void within(onnx::GraphProto& subgraph, const std::function<void()>& work);
  /// Keeps new nodes and constants from taking a name that a file uses.
  void reserve(const std::string& name) { taken_.insert(name); }
  /// `stem`, numbered if it has been used.
  Name fresh(const std::string& stem);

  /// The model around the graph.
  onnx::ModelProto header = own_header();
  onnx::GraphProto proto;
  std::map<Name, Constant> constants;
  /// The module path that new nodes are named under.
  std::string scope;
  /// Products whose shapes keep a runtime from making a Gemm of them and the Add that follows.
  std::unordered_set<Name> unmerged_products;

 private:
  std::map<std::string, const Site*> sites_;
  std::unordered_map<std::string, Name> known_nodes_;
  std::unordered_map<std::string, int> uses_of_stem_;
  std::unordered_set<std::string> taken_;
  /// The names that constants were asked to have, and those that they got.
  Renames constant_names_;
  std::unordered_map<Name, std::pair<Name, DataType>> widened_;
};

/// A dotted name without its last part.
std::string parent_path(const std::string& name);

}  // namespace wrapq::exporting
