#include "onnx/simplify.h"

#include <cmath>
#include <optional>

namespace wrapq::exporting {
namespace {

class Simplifier {
 public:
  explicit Simplifier(Graph& graph) : graph_(graph), index_(graph.proto.node()) {}

  void run() {
    for (const Node* node : index_.nodes) {
      if (is_op(node, {"Mul"})) reorder_gelu(*node);
      if (is_op(node, {"Where"})) drop_idle_guard(*node);
    }
    for (auto* part : all_graphs(graph_.proto)) {
      for (Node& node : *part->mutable_node()) {
        if (const auto found = new_inputs_.find(&node); found != new_inputs_.end())
          node.mutable_input()->Assign(found->second.begin(), found->second.end());
        for (Name& input : *node.mutable_input()) input = renamed(replacements_, input);
      }
    }
  }

 private:
  /// The number that all elements of `value` are, if that is plain to see.
  std::optional<double> uniform(const Name& value, int depth = 0) const {
    constexpr int kDeepest = 8;
    if (const auto stored = graph_.constants.find(value); stored != graph_.constants.end()) {
      const DataType type = stored->second.type;
      if (type != onnx::TensorProto::FLOAT && type != onnx::TensorProto::BOOL) return {};
      const Tensor values = stored->second.load().flatten();
      if (values.numel() == 0 || !values.eq(values[0]).all().item<bool>()) return {};
      return values[0].item<double>();
    }
    const Node* node = depth < kDeepest ? index_.producer(value) : nullptr;
    if (is_op(node, {"Expand"})) return uniform(input_of(*node, 0), depth + 1);
    const auto condition = is_op(node, {"Where"}) ? uniform(input_of(*node, 0), depth + 1) : std::nullopt;
    return condition ? uniform(input_of(*node, *condition != 0 ? 1 : 2), depth + 1) : std::nullopt;
  }

  /// The runtime fuses x * (1 + erf) * 0.5, and not x * (0.5 * (1 + erf)).
  void reorder_gelu(const Node& product) {
    const Name& x = input_of(product, 0);
    const Node* halving = index_.producer(input_of(product, 1), "Mul");
    if (halving == nullptr || index_.sole_reader(halving->output(0)) != &product) return;
    const Node* sum = index_.producer(input_of(*halving, 1), "Add");
    const Node* erf = sum != nullptr ? index_.producer(input_of(*sum, 0), "Erf") : nullptr;
    const Node* scaling = erf != nullptr ? index_.producer(input_of(*erf, 0), "Div") : nullptr;
    if (scaling == nullptr || input_of(*scaling, 0) != x || uniform(halving->input(0)) != 0.5) return;
    new_inputs_[halving] = {x, sum->output(0)};
    new_inputs_[&product] = {halving->output(0), halving->input(0)};
  }

  bool is_finite_mask(const Name& mask) const {
    const Node* choice = index_.producer(mask, "Where");
    const auto is_finite = [&](const Name& value) { return std::isfinite(uniform(value).value_or(NAN)); };
    return is_finite(mask) ||
           (choice != nullptr && is_finite(choice->input(1)) && is_finite(choice->input(2)));
  }

  /// torch's attention is exported as Where(IsNaN(p), 0, p), for p = Softmax(scores + mask). Only a row that
  /// is all -inf needs that guard.
  void drop_idle_guard(const Node& guard) {
    const Node* test = index_.producer(input_of(guard, 0), "IsNaN");
    const Node* softmax = index_.producer(input_of(guard, 2), "Softmax");
    if (test == nullptr || softmax == nullptr || input_of(*test, 0) != softmax->output(0)) return;
    const Node* masking = index_.producer(input_of(*softmax, 0), "Add");
    const Name& scores = masking != nullptr ? input_of(*masking, 0) : input_of(*softmax, 0);
    if (index_.producer(scores, "MatMul") == nullptr) return;
    if (masking == nullptr || is_finite_mask(input_of(*masking, 1)))
      replacements_[guard.output(0)] = softmax->output(0);
  }

  Graph& graph_;
  const Index index_;
  std::unordered_map<const Node*, std::vector<Name>> new_inputs_;
  Renames replacements_;
};

}  // namespace

void simplify_for_runtime(Graph& graph) { Simplifier(graph).run(); }

}  // namespace wrapq::exporting
