#include "onnx/file/taps.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <algorithm>

namespace wrapq::exporting {
namespace {

using onnx::GraphProto;
using onnx::TensorProto;
using Outlets = std::map<Name, Outlet>;

void declare(onnx::ValueInfoProto& value, const Name& name, DataType type) {
  value.set_name(name);
  value.mutable_type()->mutable_tensor_type()->set_elem_type(type);
}

/// Moves the last of `items` to `position`.
template <class Items>
void move_last_to(Items& items, int position) {
  for (int i = items.size() - 1; i > position; --i) items.SwapElements(i, i - 1);
}

class Tapping {
 public:
  Tapping(Graph& graph, const std::map<Name, DataType>& wanted) : graph_(graph), wanted_(wanted) {}

  /// Rebuilds the nodes in `graph_`, which belong to `part`, and returns outlets that are values of `part`.
  Outlets tap(const GraphProto& part, bool is_top) {
    Outlets outlets;
    const auto offer = [&](const Name& name) {
      if (wanted_.contains(name)) outlets[name] = is_top ? Outlet{name} : flattened(name);
    };
    Nodes nodes = graph_.take_nodes();
    for (const auto& input : part.input()) offer(input.name());
    for (Node& node : nodes) {
      const auto outputs = node.output();
      if (is_op(&node, {"If", "Loop", "Scan"})) {
        outlets.merge(tap_inside(node));
      } else {
        *graph_.proto.add_node() = std::move(node);
      }
      std::ranges::for_each(outputs, offer);
    }
    return outlets;
  }

 private:
  Name flat(const Name& x) { return graph_.add("Reshape", {x, graph_.ints({-1})}); }
  Name joined(const Name& a, const Name& b) { return graph_.add("Concat", {a, b}, {{"axis", 0}}); }
  Name nothing(DataType type) {
    return graph_.constant(fmt::format("Empty({})", int{type}), at::empty({0}), type);
  }

  Outlet flattened(const Name& value) {
    const Name shape = graph_.add("Shape", {value});
    return {flat(graph_.cast(value, TensorProto::FLOAT)), joined(graph_.add("Shape", {shape}), shape)};
  }

  void add_output(GraphProto& body, const std::function<Name()>& make, DataType type) {
    const Name name = graph_.fresh("outlet");
    graph_.within(body, [&] { graph_.add_identity(make(), name); });
    declare(*body.add_output(), name, type);
  }

  /// Adds an output to `node` that gives all that `inner`, a value of `body`, held.
  Name bring_out(Node& node, GraphProto& body, const Name& inner, DataType type) {
    Name outer = graph_.fresh("outlet");
    node.add_output(outer);
    if (node.op_type() == "If") {
      for (GraphProto* branch : subgraphs_of(node))
        add_output(*branch, [&] { return branch == &body ? inner : nothing(type); }, type);
    } else if (node.op_type() == "Scan") {
      add_output(body, [&] { return inner; }, type);
      for (auto& attribute : *node.mutable_attribute()) {
        if (attribute.name().starts_with("scan_output_")) attribute.add_ints(0);
      }
    } else {
      // A Loop's tensors may grow, so they are carried along and not stacked.
      while (node.input_size() < 2) node.add_input("");
      const int carried = node.input_size() - 2;
      const Name so_far = graph_.fresh("outlet");
      node.add_input(nothing(type));
      declare(*body.add_input(), so_far, type);
      add_output(body, [&] { return joined(so_far, inner); }, type);
      move_last_to(*body.mutable_output(), carried + 1);
      move_last_to(*node.mutable_output(), carried);
    }
    return outer;
  }

  Outlets tap_inside(Node& node) {
    Outlets outlets;
    for (GraphProto* body : subgraphs_of(node)) {
      Outlets inner;
      graph_.within(*body, [&] { inner = tap(*body, /*is_top=*/false); });
      for (const auto& [value, outlet] : inner) {
        outlets[value] = {bring_out(node, *body, outlet.values, TensorProto::FLOAT),
                          bring_out(node, *body, outlet.shapes, TensorProto::INT64)};
      }
    }
    const bool stacks = node.op_type() == "Scan";
    *graph_.proto.add_node() = std::move(node);
    for (auto& [value, outlet] : outlets) {
      if (stacks) outlet = {flat(outlet.values), flat(outlet.shapes)};
    }
    return outlets;
  }

  Graph& graph_;
  const std::map<Name, DataType>& wanted_;
};

}  // namespace

std::vector<Tensor> Outlet::tensors(const Tensor& values, const Tensor& shapes) {
  if (!shapes.defined()) return {values};
  std::vector<Tensor> found;
  const auto* next = shapes.const_data_ptr<int64_t>();
  const auto* end = next + shapes.numel();
  for (int64_t offset = 0; next < end; next += *next + 1) {
    const at::IntArrayRef sizes(next + 1, *next);
    found.push_back(values.narrow(0, offset, c10::multiply_integers(sizes)).view(sizes));
    offset += found.back().numel();
  }
  return found;
}

Outlets add_outlets(Graph& graph, const std::map<Name, DataType>& wanted) {
  graph.scope = "outlets";
  Outlets outlets = Tapping(graph, wanted).tap(graph.proto, /*is_top=*/true);
  const auto expose = [&](Name& value, DataType type) {
    const Name name = graph.fresh("outlet");
    graph.add_identity(value, name);
    declare(*graph.proto.add_output(), name, type);
    value = name;
  };
  for (auto& [value, outlet] : outlets) {
    const bool is_float32 = !outlet.shapes.empty() || wanted.at(value) == TensorProto::FLOAT;
    if (!is_float32) outlet.values = graph.cast(outlet.values, TensorProto::FLOAT);
    expose(outlet.values, TensorProto::FLOAT);
    if (!outlet.shapes.empty()) expose(outlet.shapes, TensorProto::INT64);
  }
  return outlets;
}

}  // namespace wrapq::exporting
