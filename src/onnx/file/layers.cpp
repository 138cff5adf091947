// Finds the weighted layers of a graph.
#include <ATen/TensorOperators.h>

#include <algorithm>

#include "onnx/file/parts.h"

namespace wrapq::exporting {
namespace {

using Kind = Layer::Kind;

/// A narrower table would be little smaller with its scales, and is seldom an embedding.
constexpr int64_t kNarrowestTable = 16;
/// In a smaller model the last layer is too much of the whole to count as a head.
constexpr size_t kFewestLayersWithHead = 12;

/// `values` with one entry an output, if they vary only along the axis that has `trailing` axes after it.
Tensor per_output(const Tensor& values, int64_t outputs, int64_t trailing, int64_t most_axes) {
  if (!values.defined() || values.dim() > most_axes) return {};
  const bool varies = values.dim() > trailing && values.size(-1 - trailing) == outputs;
  if (values.numel() != (varies ? outputs : 1)) return {};
  return values.to(at::kFloat).flatten().expand({outputs}).contiguous();
}

const Name& other_input(const Node& node, const Name& one) {
  return input_of(node, input_of(node, 0) == one ? 1 : 0);
}

class LayerFinder {
 public:
  explicit LayerFinder(Parts& parts) : parts_(parts), weights_(parts.weights) {}

  void visit(const Node& node) {
    if (is_op(&node, {"Gather"})) return table(node);
    if (weights_.is_constant(node.output(0))) return;
    if (is_op(&node, {"MatMul", "Gemm"})) return product(node);
    if (is_op(&node, {"Conv", "ConvTranspose"})) return convolution(node);
    const bool multiplies =
        !node.domain().empty() || is_op(&node, {"LSTM", "GRU", "RNN", "Einsum", "DeformConv"});
    if (multiplies && std::ranges::any_of(node.input(), [&](const Name& name) { return is_matrix(name); }))
      leave(node, fmt::format("{} has no quantized form", node.op_type()));
  }

 private:
  bool is_matrix(const Name& name) const {
    const Tensor values = weights_.floats(name);
    return values.defined() && values.dim() >= 2;
  }

  void leave(const Node& node, std::string reason) { parts_.bare.push_back({&node, "", std::move(reason)}); }

  FileLayer& add(const Node& node, Kind kind, const Tensor& weight, const Name& stored) {
    FileLayer& added = parts_.layers.emplace_back(FileLayer{.layer = Layer(kind, weight),
                                                            .node = &node,
                                                            .type = weights_.type_of(stored),
                                                            .output = node.output(0)});
    added.layer.weight_is_fixed = true;
    return added;
  }

  static void absorb(FileLayer& layer, const Node& node) {
    layer.absorbed.push_back(&node);
    layer.output = node.output(0);
  }

  void table(const Node& node) {
    const Tensor rows = weights_.floats(input_of(node, 0));
    const bool fits =
        rows.defined() && rows.dim() == 2 && rows.size(0) > 0 && rows.size(1) >= kNarrowestTable;
    // A table with infinities is a mask.
    if (fits && node.input_size() == 2 && int_attribute(node, "axis", 0) == 0 && is_ordinary(rows))
      add(node, Kind::embedding, rows, node.input(0));
  }

  static bool is_ordinary(const Tensor& table) {
    constexpr float kMaskMagnitude = 1e4;
    const auto [low, high] = table.aminmax();
    return low.item<float>() > -kMaskMagnitude && high.item<float>() < kMaskMagnitude;
  }

  void product(const Node& node) {
    const bool is_gemm = node.op_type() == "Gemm";
    const Name& stored = input_of(node, 1);
    const Tensor weight = weights_.floats(stored, int_attribute(node, "transB", 0) == 0);
    if (is_matrix(input_of(node, 0))) return leave(node, "its weight is the left operand");
    if (!weights_.is_constant(stored)) return;
    if (!weight.defined()) return leave(node, "it computes in neither float32 nor a half type");
    if (weight.dim() != 2 || weight.numel() == 0) return leave(node, "its weight is not a matrix");
    if (int_attribute(node, "transA", 0) != 0) return leave(node, "it transposes its input");
    const float alpha = float_attribute(node, "alpha", 1);
    const float beta = float_attribute(node, "beta", 1);
    const Name& added = input_of(node, 2);
    const Tensor bias = per_output(weights_.floats(added), weight.size(0), 0, 2);
    if (!added.empty() && !bias.defined() && beta != 1) return leave(node, "it scales a tensor that it adds");

    FileLayer& layer = add(node, Kind::linear, alpha == 1 ? weight : weight.to(at::kFloat) * alpha, stored);
    if (bias.defined()) layer.layer.bias = bias * beta;
    if (!bias.defined()) layer.addend = added;
    const Node* next = parts_.index.sole_reader(layer.output);
    if (!added.empty() || !is_op(next, {"Add"})) return;
    const int most_axes = is_gemm ? 2 : parts_.rank_of(node.input(0)).value_or(1);
    layer.layer.bias =
        per_output(weights_.floats(other_input(*next, layer.output)), weight.size(0), 0, most_axes);
    if (layer.layer.bias.defined()) absorb(layer, *next);
  }

  void convolution(const Node& node) {
    const Name& stored = input_of(node, 1);
    const Tensor weight = weights_.floats(stored);
    const Tensor bias = weights_.floats(input_of(node, 2));
    if (!weights_.is_constant(stored)) return leave(node, "its weight is computed from the inputs");
    if (!weight.defined()) return leave(node, "it computes in neither float32 nor a half type");
    if (!input_of(node, 2).empty() && !bias.defined())
      return leave(node, "its bias is computed from the inputs");
    const bool transposed = node.op_type() == "ConvTranspose";
    const int64_t groups = int_attribute(node, "group", 1);
    const bool is_whole =
        weight.dim() >= 3 && weight.numel() > 0 && groups > 0 && weight.size(0) % groups == 0;
    if (!is_whole ||
        (bias.defined() && bias.numel() != (transposed ? weight.size(1) * groups : weight.size(0))))
      return leave(node, "its weight does not fit it");

    FileLayer& layer =
        add(node, transposed ? Kind::transposed_convolution : Kind::convolution, weight, stored);
    layer.layer.bias = bias.defined() ? bias.flatten() : bias;
    layer.layer.window = window_of(node, weight);
    // A weight that several nodes read is stored once, so nothing can be folded into it.
    const bool is_own = parts_.index.readers(stored).size() == 1;
    while (is_own && (!transposed || groups == 1) && fold_next(layer)) {
    }
  }

  static Layer::Window window_of(const Node& node, const Tensor& weight) {
    const auto axes = static_cast<size_t>(weight.dim() - 2);
    Layer::Window window{ints_attribute(node, "strides"), ints_attribute(node, "pads"),
                         ints_attribute(node, "dilations"), int_attribute(node, "group", 1)};
    window.stride.resize(axes, 1);
    window.dilation.resize(axes, 1);
    window.padding.resize(2 * axes, 0);
    const auto* automatic = find_attribute(node, "auto_pad");
    if (automatic == nullptr || !automatic->s().starts_with("SAME")) return window;
    for (size_t axis = 0; axis < axes; ++axis) {
      const int64_t total = window.dilation[axis] * (weight.size(static_cast<int64_t>(axis) + 2) - 1);
      window.padding[axis] = total / 2;
      window.padding[axes + axis] = total - total / 2;
    }
    return window;
  }

  /// Folds a batch norm, or a product or sum with one number a channel, into the convolution before it.
  bool fold_next(FileLayer& found) {
    Layer& layer = found.layer;
    const Node* next = parts_.index.sole_reader(found.output);
    const int64_t axis = layer.weight_site.channel_axis;
    const int64_t outputs = layer.weight.size(axis);
    Tensor factor;
    Tensor shift;
    if (is_op(next, {"Mul", "Add"})) {
      const Tensor operand = weights_.floats(other_input(*next, found.output));
      (next->op_type() == "Mul" ? factor : shift) =
          per_output(operand, outputs, layer.weight.dim() - 2, layer.weight.dim());
    } else if (is_op(next, {"BatchNormalization"}) && next->output_size() == 1) {
      std::vector<Tensor> terms;
      for (int i = 1; i <= 4; ++i)
        terms.push_back(per_output(weights_.floats(input_of(*next, i)), outputs, 0, 1));
      if (!std::ranges::all_of(terms, &Tensor::defined)) return false;
      factor = terms[0] / (terms[3] + float_attribute(*next, "epsilon", 1e-5F)).sqrt();
      shift = terms[1] - terms[2] * factor;
    }
    if (!factor.defined() && !shift.defined()) return false;
    if (factor.defined()) {
      Ints shape(layer.weight.dim(), 1);
      shape[axis] = outputs;
      layer.weight = layer.weight * factor.view(shape);
      if (layer.bias.defined()) layer.bias = layer.bias * factor;
    }
    if (shift.defined()) layer.bias = layer.bias.defined() ? layer.bias + shift : shift;
    absorb(found, *next);
    return true;
  }

  Parts& parts_;
  const Weights& weights_;
};

/// The constant of one number a channel that `node` has as an input.
Affine::Parameter parameter_of(const Parts& parts, const Node* node, std::initializer_list<int> inputs,
                               int64_t width) {
  for (const int input : inputs) {
    const Name& name = input_of(*node, input);
    const Tensor values = parts.weights.floats(name);
    if (values.defined() && values.sizes() == at::IntArrayRef{width} &&
        parts.weights.type_of(name) == onnx::TensorProto::FLOAT) {
      return {node, input, values.to(at::kFloat)};
    }
  }
  return {};
}

Affine affine_making(const Parts& parts, const Name& value, int64_t width) {
  const Node* last = parts.index.producer(value);
  if (is_op(last, {"LayerNormalization", "RMSNormalization"})) {
    const Affine found{parameter_of(parts, last, {1}, width), parameter_of(parts, last, {2}, width)};
    return input_of(*last, 2).empty() || found.shift.node != nullptr ? found : Affine{};
  }
  if (is_op(last, {"Mul"})) return {parameter_of(parts, last, {0, 1}, width)};
  if (!is_op(last, {"Add"})) return {};
  const Affine::Parameter shift = parameter_of(parts, last, {0, 1}, width);
  const Name& scaled = input_of(*last, 1 - shift.input);
  const Node* product = parts.index.producer(scaled, "Mul");
  if (shift.node == nullptr || product == nullptr || parts.index.sole_reader(scaled) != last) return {};
  return {parameter_of(parts, product, {0, 1}, width), shift};
}

/// A head that is a table's twin, or a classifier's Gemm, is too sensitive for fewer bits than a table gets.
void find_heads(Parts& parts) {
  std::unordered_set<const void*> tables;
  for (const FileLayer& found : parts.layers) {
    if (found.layer.kind == Kind::embedding) tables.insert(found.layer.weight.unsafeGetTensorImpl());
  }
  for (FileLayer& found : parts.layers) {
    const Node* reader = parts.index.sole_reader(found.output);
    const bool classifies = is_op(found.node, {"Gemm"}) && is_op(reader, {"Identity"}) &&
                            parts.layers.size() >= kFewestLayersWithHead;
    if (classifies || tables.contains(found.layer.weight.unsafeGetTensorImpl()))
      found.layer.weight_site.role = Role::table;
  }
}

void find_affines(Parts& parts) {
  for (const FileLayer& layer : parts.layers) {
    const Name& value = layer.input();
    if (layer.layer.kind != Kind::linear || parts.affines.contains(value) || parts.layer_making(value))
      continue;
    const bool only_layers_read = std::ranges::all_of(parts.index.readers(value), [&](const Node* reader) {
      const FileLayer* other = parts.layer_at(reader);
      return other != nullptr && other->layer.kind == Kind::linear && other->addend != value;
    });
    const Affine affine =
        only_layers_read ? affine_making(parts, value, layer.layer.weight.size(1)) : Affine{};
    if (affine.gain.node != nullptr) parts.affines[value] = affine;
  }
}

}  // namespace

void find_layers(Parts& parts) {
  LayerFinder finder(parts);
  for (const Node* node : parts.index.nodes) finder.visit(*node);
  for (FileLayer& layer : parts.layers) {
    parts.layers_by_node[layer.node] = parts.layers_by_output[layer.output] = &layer;
    parts.scaled_like[layer.output] = &layer.layer;
  }
  find_heads(parts);
  find_affines(parts);
}

}  // namespace wrapq::exporting
