#include "onnx/lower.h"

#include <algorithm>
#include <set>
#include <string_view>

#include "onnx/block_formats.h"
#include "onnx/float16.h"
#include "onnx/operators.h"
#include "onnx/rounding.h"
#include "onnx/simplify.h"
#include "onnx/tidy.h"

namespace wrapq::exporting {
namespace {

constexpr DataType kHalf = onnx::TensorProto::FLOAT16;

/// The ops that ONNX Runtime moves a Q or a DQ across, or merges into one.
bool is_transparent(const Node& node) {
  static const std::set<std::string_view> ops = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice",
                                                 "MaxPool", "Pad",       "Relu",    "Clip"};
  return ops.contains(node.op_type());
}

bool have_same_grid(const Quantizer& a, const Quantizer& b) {
  return &a == &b || (a.spec() == b.spec() && !a.spec().dynamic && a.scale().equal(b.scale()) &&
                      a.zero_point().equal(b.zero_point()));
}

class Lowering {
 public:
  Lowering(Graph& graph, const std::vector<const Layer*>& layers, const Recipe& recipe)
      : graph_(graph),
        target_(Target::named(recipe.target)),
        accuracy_level_(recipe.accuracy_level),
        nodes_(graph.take_nodes()),
        index_(nodes_) {
    for (const auto* layer : layers) layers_[&layer->weight_site] = layer;
    for (const Node* node : index_.nodes) {
      if (const auto* table = is_op(node, {"Gather"}) ? weight_marker(node->input(0)) : nullptr)
        tables_.insert(&quantizer_of(*table));
    }
  }

  void run() { lower_nodes(nodes_); }

 private:
  void lower_nodes(const Nodes& nodes) {
    for (const auto& node : nodes) {
      graph_.scope = node.name().substr(0, node.name().rfind('/'));
      if (node.op_type() == kMarker) {
        replacements_[node.output(0)] = lower_marker(node);
      } else if (const auto* table = gathered_table(node)) {
        replacements_[node.output(0)] = dequantized_rows(graph_, quantizer_of(*table), shape_of(*table),
                                                         lowered(node.input(1)), node.name());
      } else if (const Name product = product_on_codes(node); !product.empty()) {
        replacements_[node.output(0)] = product;
        graph_.unmerged_products.insert(node.output(0));
      } else {
        keep(node);
      }
    }
  }

  const Node* weight_of_product(const Node& product) const {
    const auto* transpose =
        is_op(&product, {"MatMul"}) ? producer(input_of(product, 1), "Transpose") : nullptr;
    return transpose ? weight_marker(transpose->input(0)) : nullptr;
  }

  /// Empty unless the node is a Linear's product that becomes one of the runtime's own.
  Name product_on_codes(const Node& node) {
    const Layer* layer = layer_of(weight_of_product(node));
    if (layer == nullptr) return "";
    if (has_packed_product(*layer))
      return packed_product(graph_, lowered(node.input(0)), *layer, node.name(), accuracy_level_);
    const Node* input = producer(node.input(0), kMarker);
    if (input == nullptr || !has_dynamic_product(*layer)) return "";
    return dynamic_product(graph_, lowered(input->input(0)), *layer, node.name());
  }

  /// Whether the runtime should make floats of the weight as it loads the file.
  bool is_folded(const Node& weight) const {
    const Layer* layer = layer_of(&weight);
    return target_.packs_weights && layer != nullptr && !layer->input_site.rounds() &&
           is_foldable(quantizer_of(weight));
  }

  void keep(const Node& node) {
    Node kept = node;
    for (auto& input : *kept.mutable_input()) input = lowered(input);
    if (is_op(&node, {"MatMul"})) lower_product(node, kept);
    if (is_op(&node, {"Conv", "ConvTranspose", "Gemm"})) lower_convolution(node, kept);
    if (is_op(&node, {"Add"}) && would_become_gemm(node)) kept.set_op_type("Sum");
    const auto bodies = subgraphs_of(node);
    for (size_t i = 0; i < bodies.size(); ++i) {
      ++depth_;
      graph_.within(*subgraphs_of(kept)[i], [&] {
        graph_.take_nodes();
        lower_nodes(bodies[i]->node());
      });
      --depth_;
    }
    if (is_op(&node, {"Cast"}) && int_attribute(node, "to", 0) == kHalf &&
        graph_.was_widened(kept.input(0), kHalf)) {
      replacements_[node.output(0)] = graph_.narrow(kept.input(0), kHalf);
    } else if (computes_in_half(kept)) {
      for (auto& input : *kept.mutable_input()) input = in_half(input);
      *graph_.proto.add_node() = std::move(kept);
      replacements_[node.output(0)] = graph_.widen(node.output(0), kHalf);
    } else {
      *graph_.proto.add_node() = std::move(kept);
    }
  }

  /// Whether the node is part of a layer whose Dequantize gives float16. A Cast there would prevent fusion.
  bool computes_in_half(const Node& node) const {
    const auto is_half = [&](int input) { return graph_.was_widened(input_of(node, input), kHalf); };
    if (is_op(&node, {"MatMul", "Conv", "ConvTranspose"})) return is_half(0) && is_half(1);
    return is_op(&node, {"Add"}) && is_half(0) && graph_.constants.contains(node.input(1));
  }

  Name in_half(const Name& x) {
    if (!graph_.constants.contains(x)) return graph_.narrow(x, kHalf);
    const Constant wide = graph_.constants.at(x);
    return graph_.constant(x + ".float16", {kHalf, wide.dims, wide.load});
  }

  /// ONNX Runtime crashes on a DQ whose codes belong to an outer graph.
  WeightForm here(WeightForm form) const {
    form.local = depth_ > 0 && target_.requantizes;
    return form;
  }

  Name lower_marker(const Node& marker) {
    const auto& quantizer = quantizer_of(marker);
    if (graph_.site_of(marker).role == Role::gain) {
      return dequantized_gain(graph_, quantizer, graph_.constants.at(marker.input(0)));
    }
    if (const Layer* layer = layer_of(&marker); layer != nullptr && has_packed_product(*layer)) return "";
    if (is_folded(marker)) return foldable_weight(graph_, quantizer, shape_of(marker));
    if (graph_.site_of(marker).is_constant())
      return dequantized_weight(graph_, quantizer, shape_of(marker), here({}));
    auto x = lowered(marker.input(0));
    const auto* previous = producer(marker.input(0), kMarker);
    if (previous && have_same_grid(quantizer_of(*previous), quantizer)) return x;
    return round_activation(graph_, needs_fence(marker) ? fence(x) : x, quantizer, target_);
  }

  /// Whether the runtime would merge the marker's Q with what comes before, and lose accuracy or speed.
  bool needs_fence(const Node& marker) const {
    const auto* source = origin(marker.input(0));
    if (!source) return false;
    // Two pairs in a row become one, and the integer Softmax is only approximate.
    if (source->op_type() == kMarker) return !have_same_grid(quantizer_of(*source), quantizer_of(marker));
    if (source->op_type() == "Softmax") return true;
    if (source->op_type() != "MatMul") return false;
    // Before a Q, a product with only its weight rounded does not become a MatMulNBits.
    const Layer* layer = layer_of(weight_of_product(*source));
    if (layer != nullptr && layer->runtime_input_block() > 0) return true;
    // Before a Q, a product stays on integers only if that Q is its one reader and gives the input's type.
    const auto& quantizer = quantizer_of(marker);
    return activation_type(quantizer, target_) != onnx::TensorProto::UINT8 || quantizer.spec().dynamic ||
           quantizer.scale().numel() > 1 || index_.readers(source->output(0)).size() > 1;
  }

  void lower_product(const Node& product, Node& kept) {
    const auto* weight = weight_of_product(product);
    const auto* layer = layer_of(weight);
    if (!layer) {
      // Integer kernels take one scale for an activation.
      for (const int index : {0, 1}) {
        if (has_channel_scales(product.input(index))) kept.set_input(index, fence(kept.input(index)));
      }
      return;
    }
    const auto& quantizer = quantizer_of(*weight);
    const Ints& shape = shape_of(*weight);
    if (is_block_format(quantizer.spec())) return;
    if (is_folded(*weight)) {
      graph_.unmerged_products.insert(product.output(0));
    } else if (layer->runtime_input_block() > 0) {
      // A product becomes a MatMulNBits only if it has its constants to itself.
      const WeightForm own{.transposed = true, .copy = weight_only_uses_[&quantizer]++};
      kept.set_input(1, dequantized_weight(graph_, quantizer, shape, here(own)));
      if (is_rounded(product.input(0))) kept.set_input(0, fence(kept.input(0)));
    } else if (target_.requantizes && !layer->has_integer_operands()) {
      kept.set_input(1, float_operand(quantizer, shape));
    } else if (target_.reads_codes || !tables_.contains(&quantizer)) {
      kept.set_input(1, dequantized_weight(graph_, quantizer, shape, here({.transposed = true})));
    }
  }

  /// The weight of a product that must stay in float. Next to its DQ, that would become a MatMulNBits, which
  /// rounds the input. The DQ then runs on every call, and is quick only on bytes in these two layouts.
  Name float_operand(const Quantizer& quantizer, const Ints& shape) {
    const bool in_groups = quantizer.spec().granularity == Granularity::group;
    Name values =
        fence(dequantized_weight(graph_, quantizer, shape, here({.transposed = in_groups, .widened = true})));
    if (in_groups) return values;
    return graph_.add("Transpose", {values}, {{"perm", Ints{1, 0}}});
  }

  void lower_convolution(const Node& convolution, Node& kept) {
    const auto* layer = layer_of(weight_marker(convolution.input(1)));
    const bool has_bias = convolution.input_size() > 2;
    const bool integer_bias = has_bias && layer && layer->bias_scale().defined();
    if (integer_bias) kept.set_input(2, dequantized_bias(graph_, *layer));
    // Behind a DQ, whatever is still float in a convolution or a Gemm would be quantized as the file is
    // loaded.
    const bool on_integers = layer && layer->has_integer_operands() && has_bias == integer_bias;
    if (!on_integers && is_rounded(convolution.input(0))) kept.set_input(0, fence(kept.input(0)));
  }

  /// MatMul and Add merge into a Gemm, which has no integer kernel for a float bias.
  bool would_become_gemm(const Node& add) const {
    return target_.requantizes && std::ranges::any_of(add.input(), [&](const Name& term) {
             const auto* product = producer(term, "MatMul");
             return product && !graph_.unmerged_products.contains(term) &&
                    (is_rounded(product->input(0)) || is_rounded(product->input(1)));
           });
  }

  /// The same values, from a node that no optimizer looks through. An Identity would be removed first.
  Name fence(const Name& x) { return target_.requantizes ? graph_.add("Sum", {x}) : x; }

  Name lowered(const Name& name) const { return renamed(replacements_, name); }

  const Node* producer(const Name& name, std::string_view op = {}) const { return index_.producer(name, op); }

  /// The node that makes `name`, past any that are transparent.
  const Node* origin(const Name& name) const {
    const auto* node = producer(name);
    while (node && is_transparent(*node)) node = producer(node->input(0));
    return node;
  }

  bool is_rounded(const Name& name) const {
    const auto* source = origin(name);
    return source && source->op_type() == kMarker;
  }

  bool has_channel_scales(const Name& name) const {
    return is_rounded(name) && quantizer_of(*origin(name)).spec().granularity == Granularity::channel;
  }

  const Node* weight_marker(const Name& name) const {
    const auto* marker = producer(name, kMarker);
    return marker && graph_.site_of(*marker).is_constant() ? marker : nullptr;
  }

  const Node* gathered_table(const Node& node) const {
    return is_op(&node, {"Gather"}) && target_.reads_codes ? weight_marker(node.input(0)) : nullptr;
  }

  const Layer* layer_of(const Node* weight) const {
    const auto found = weight ? layers_.find(&graph_.site_of(*weight)) : layers_.end();
    return found == layers_.end() ? nullptr : found->second;
  }

  const Quantizer& quantizer_of(const Node& marker) const { return *graph_.site_of(marker).quantizer; }
  const Ints& shape_of(const Node& weight) const { return graph_.constants.at(weight.input(0)).dims; }

  Graph& graph_;
  const Target& target_;
  int64_t accuracy_level_;
  /// The marked graph. Every question about structure is asked of it.
  const Nodes nodes_;
  const Index index_;
  /// How many subgraphs the node at hand lies in.
  int depth_ = 0;
  std::unordered_map<const Site*, const Layer*> layers_;
  std::set<const Quantizer*> tables_;
  std::unordered_map<const Quantizer*, int64_t> weight_only_uses_;
  Renames replacements_;
};

}  // namespace

int64_t lower(Graph& graph, const std::vector<const Layer*>& layers, const Recipe& recipe) {
  // In float16 a finite mask can overflow.
  if (Target::named(recipe.target).requantizes && !recipe.float16) simplify_for_runtime(graph);
  Lowering(graph, layers, recipe).run();
  if (!recipe.float16) return 0;
  drop_unused(graph);
  return convert_to_float16(graph, recipe.skip_ops);
}

}  // namespace wrapq::exporting
