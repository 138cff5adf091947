#pragma once

#include <map>
#include <unordered_set>

#include "onnx/graph.h"
#include "wrapq/onnx/runtime.h"

namespace wrapq::exporting {

/// The values of a graph that depend on no input.
class Weights {
 public:
  /// `runtime`, if given, computes those that layers read and that are more than views of a stored tensor.
  Weights(const Graph& graph, const Index& index, Runtime* runtime);

  bool is_constant(const Name& name) const { return constants_.contains(name); }
  /// The float tensor, or undefined if `name` is none or unknown. Tied weights give the same object.
  Tensor floats(const Name& name, bool transposed = false) const;
  /// A stored tensor of any type, or undefined.
  Tensor stored(const Name& name) const;
  /// The type that `name` has in the graph, if `floats` gives it.
  DataType type_of(const Name& name) const { return views_.at(name).type; }

 private:
  struct View {
    Name root;
    DataType type;
    bool transposed = false;
  };
  void follow(const Node& node);
  void compute(const std::vector<Name>& names, const Index& index, Runtime& runtime);

  const Graph& graph_;
  std::unordered_set<Name> constants_;
  std::unordered_map<Name, View> views_;
  mutable std::map<std::pair<Name, bool>, Tensor> tensors_;
};

/// Whether it is float32, float16 or bfloat16.
bool is_float(int64_t type);

}  // namespace wrapq::exporting
