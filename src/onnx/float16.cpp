// A node computes in float16 if it reads a weight or a float16 value. So what comes only from shapes, ids and
// small constants, such as positions and masks, stays float32 until it meets the activations.
#include "onnx/float16.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>
#include <onnx/defs/schema.h>

#include <algorithm>

#include "onnx/file/opsets.h"
#include "onnx/file/stored_tensors.h"

namespace wrapq::exporting {
namespace {

using onnx::TensorProto;

constexpr float kLargestHalf = 65504;
constexpr float kSmallestHalf = 0x1p-24F;
/// A finite number this far from zero stands for infinity.
constexpr float kLeastMask = 1e9;
/// Its exponential is still zero, and a few such masks and a score can be added without overflow.
constexpr float kHalfMask = 1e4;

/// Ops that count, sum without bound, draw random numbers or mark a border of the graph.
bool needs_float32(const Node& node) {
  return is_op(&node, {"Identity", "Cast", "CastLike", "CumSum", "Range", "ReduceSum", "ReduceSumSquare",
                       "ReduceL1", "ReduceL2", "ReduceProd", "Resize", "Upsample", "RoiAlign", "GridSample",
                       "NonMaxSuppression", "TopK", "Bernoulli", "EyeLike"}) ||
         node.op_type().starts_with("Random") || node.op_type().starts_with("Sequence") ||
         node.op_type().ends_with("uantizeLinear") || !subgraphs_of(node).empty();
}

bool is_packed_product(const Node& node) {
  return node.op_type() == "MatMulNBits" || node.op_type() == "MatMulBnb4";
}

/// The nodes of each norm that is spelled out. Its squares overflow, and a runtime fuses only all or none.
class SpelledNorms {
 public:
  SpelledNorms(const Graph& graph, const Index& index) : graph_(graph), index_(index) {
    for (const Node* node : index.nodes) {
      const bool squares =
          is_op(node, {"Pow"}) || (is_op(node, {"Mul"}) && input_of(*node, 0) == input_of(*node, 1));
      if (squares && is_op(next(node), {"ReduceMean", "ReduceSum"})) add_norm(node);
    }
  }

  std::unordered_set<const Node*> nodes;
  /// The gain and the shift, with their norm's input. A runtime fuses them only if they have its type.
  std::unordered_map<const Node*, Name> ends;

 private:
  const Node* next(const Node* node) const {
    const auto& readers = index_.readers(node->output(0));
    return readers.empty() ? nullptr : readers.front();
  }

  bool has_constant(const Node* node) const {
    return std::ranges::any_of(node->input(),
                               [&](const Name& input) { return graph_.constants.contains(input); });
  }

  void add_norm(const Node* square) {
    const Node* centring = index_.producer(input_of(*square, 0), "Sub");
    const Node* mean = centring ? index_.producer(input_of(*centring, 1), "ReduceMean") : nullptr;
    if (mean != nullptr) nodes.insert({centring, mean});
    nodes.insert({square, next(square)});
    const Node* node = next(next(square));
    for (; is_op(node, {"Sqrt", "Reciprocal", "Clip", "Expand"}) ||
           (is_op(node, {"Add", "Mul", "Div", "Pow", "Max"}) && has_constant(node));
         node = next(node)) {
      nodes.insert(node);
    }
    if (!is_op(node, {"Div", "Mul"})) return;
    nodes.insert(node);
    for (const char* op : {"Mul", "Add"}) {
      if (is_op(next(node), {op}) && has_constant(next(node)))
        ends[node = next(node)] = input_of(mean != nullptr ? *centring : *square, 0);
    }
  }

  const Graph& graph_;
  const Index& index_;
};

class Conversion {
 public:
  Conversion(Graph& graph, const std::vector<std::string>& float32_ops)
      : graph_(graph),
        float32_ops_(float32_ops),
        types_(infer_types(graph)),
        opset_(static_cast<int>(opset_of(graph.header))),
        nodes_(graph.take_nodes()),
        index_(nodes_),
        norms_(graph, index_) {}

  int64_t run() {
    for (auto& [name, constant] : graph_.constants) {
      if (constant.type == TensorProto::FLOAT) prepare(name, constant);
    }
    convert(nodes_);
    return clamped_;
  }

 private:
  Tensor with_half_masks(const Tensor& values) {
    const Tensor is_mask = (values.abs() >= kLeastMask).logical_and(values.isfinite());
    clamped_ += is_mask.sum().item<int64_t>();
    return at::where(is_mask, values.sign() * kHalfMask, values);
  }

  void prepare(const Name& name, Constant& constant) {
    if (raw_size(constant) == 0) return;
    const auto peak = [](const Tensor& values) {
      const auto [low, high] = values.aminmax();
      return std::max(-low.item<float>(), high.item<float>());
    };
    Tensor values = constant.load();
    if (!(peak(values) <= kLargestHalf)) {
      values = with_half_masks(values.to(at::kFloat));
      constant.load = [values] { return values; };
      if (peak(values.nan_to_num(0, 0, 0)) > kLargestHalf) too_large_.insert(name);
    }
    if (raw_size(constant) < kLeastLargeBytes || too_large_.contains(name)) return;
    constant.type = TensorProto::FLOAT16;
    halves_.insert(name);
  }

  void convert(const Nodes& nodes) {
    for (const Node& node : nodes) {
      Node kept = node;
      graph_.scope = node.name();
      const bool in_half = can_be_half(node);
      for (int i = 0; i < node.input_size(); ++i) {
        if (is_float32(node.input(i))) kept.set_input(i, operand(node, i, in_half && takes_half(node, i)));
      }
      for (int i = 0; i < node.output_size() && in_half; ++i) {
        if (is_float32(node.output(i)) && gives_half(node, i)) halves_.insert(node.output(i));
      }
      if (is_op(&node, {"ConstantOfShape"})) clamp_fill(kept);
      const auto bodies = subgraphs_of(node);
      for (size_t i = 0; i < bodies.size(); ++i) {
        graph_.within(*subgraphs_of(kept)[i], [&] {
          graph_.take_nodes();
          convert(bodies[i]->node());
        });
      }
      *graph_.proto.add_node() = std::move(kept);
    }
  }

  void clamp_fill(Node& node) {
    for (auto& attribute : *node.mutable_attribute()) {
      if (attribute.t().data_type() != TensorProto::FLOAT) continue;
      const Constant fill = StoredTensors({}).take(*attribute.mutable_t()).value();
      *attribute.mutable_t() =
          whole_tensor("", {fill.type, fill.dims, [&] { return with_half_masks(fill.load()); }});
    }
  }

  /// In the graph as it was.
  bool is_float32(const Name& value) const { return type_of(value) == TensorProto::FLOAT; }

  int32_t type_of(const Name& value) const {
    const auto found = types_.find(value);
    return found == types_.end() ? int32_t{TensorProto::UNDEFINED} : found->second.elem_type();
  }

  const onnx::OpSchema* schema_of(const Node& node) const {
    return node.domain().empty() ? onnx::OpSchemaRegistry::Schema(node.op_type(), opset_) : nullptr;
  }

  static const onnx::OpSchema::FormalParameter& formal(
      const std::vector<onnx::OpSchema::FormalParameter>& all, int i) {
    return all.at(std::min(static_cast<size_t>(i), all.size() - 1));
  }

  bool takes_half(const Node& node, int input) const {
    static const auto half = onnx::Utils::DataTypeUtils::ToType("tensor(float16)");
    return is_packed_product(node) || formal(schema_of(node)->inputs(), input).GetTypes().contains(half);
  }

  bool gives_half(const Node& node, int output) const {
    if (is_packed_product(node)) return true;
    const onnx::OpSchema& schema = *schema_of(node);
    for (int i = 0; i < node.input_size(); ++i) {
      const bool has_its_type =
          formal(schema.inputs(), i).GetTypeStr() == formal(schema.outputs(), output).GetTypeStr();
      if (has_its_type && is_float32(node.input(i)) && takes_half(node, i)) return true;
    }
    return false;
  }

  bool can_be_half(const Node& node) const {
    const auto is_unknown = [&](const Name& value) {
      return !value.empty() && type_of(value) == TensorProto::UNDEFINED;
    };
    if ((!schema_of(node) && !is_packed_product(node)) || needs_float32(node) ||
        norms_.nodes.contains(&node) ||
        std::ranges::find(float32_ops_, node.op_type()) != float32_ops_.end() ||
        std::ranges::any_of(node.input(), is_unknown) || std::ranges::any_of(node.output(), is_unknown) ||
        std::ranges::any_of(node.input(), [&](const Name& value) { return too_large_.contains(value); })) {
      return false;
    }
    if (norms_.ends.contains(&node)) return halves_.contains(norms_.ends.at(&node));
    const bool has_weight = is_packed_product(node) || (is_op(&node, {"MatMul", "Gemm", "Conv"}) &&
                                                        graph_.constants.contains(input_of(node, 1)));
    return has_weight ||
           std::ranges::any_of(node.input(), [&](const Name& value) { return halves_.contains(value); });
  }

  Name operand(const Node& node, int input, bool in_half) {
    const Name& value = node.input(input);
    // A Cast takes any type, and still gives the one that it did.
    if (halves_.contains(value) == in_half || is_op(&node, {"Cast"})) return value;
    if (!in_half) return graph_.cast(value, TensorProto::FLOAT);
    if (!graph_.constants.contains(value)) return graph_.cast(value, TensorProto::FLOAT16);
    const auto [copy, is_new] = half_copies_.try_emplace(value);
    if (!is_new) return copy->second;
    // A guard against dividing by zero must not become zero.
    Tensor values = graph_.constants.at(value).load().to(at::kFloat);
    if (values.numel() == 1 && values.item<float>() != 0 && std::abs(values.item<float>()) < kSmallestHalf) {
      values = values.sign() * kSmallestHalf;
      ++clamped_;
    }
    return copy->second = graph_.constant(value + ".float16", values, TensorProto::FLOAT16);
  }

  Graph& graph_;
  const std::vector<std::string>& float32_ops_;
  const ValueTypes types_;
  int opset_;
  const Nodes nodes_;
  const Index index_;
  const SpelledNorms norms_;
  /// The values that were float32, and now are float16.
  std::unordered_set<Name> halves_;
  /// Constants that float16 cannot hold, and that are no masks.
  std::unordered_set<Name> too_large_;
  Renames half_copies_;
  int64_t clamped_ = 0;
};

}  // namespace

int64_t convert_to_float16(Graph& graph, const std::vector<std::string>& float32_ops) {
  return Conversion(graph, float32_ops).run();
}

}  // namespace wrapq::exporting
