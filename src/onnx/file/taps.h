#pragma once

#include <map>

#include "onnx/graph.h"

namespace wrapq::exporting {

/// The outputs through which a graph shows one of its values.
struct Outlet {
  /// The tensors that the value held in one run, given the outputs' values. `shapes` may be undefined.
  static std::vector<Tensor> tensors(const Tensor& values, const Tensor& shapes);

  Name values;
  /// For a value in a subgraph, which may run any number of times, `values` holds the elements of all runs
  /// in a row, and this the rank and the sizes of each.
  Name shapes;
};

/// Makes outputs of these values, given with their types. One that no If, Loop or Scan can show is left out.
std::map<Name, Outlet> add_outlets(Graph& graph, const std::map<Name, DataType>& wanted);

}  // namespace wrapq::exporting
