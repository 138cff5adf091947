// Finds the tensors of a graph that a recipe may round, and names them.
#include <algorithm>
#include <unordered_set>

#include "onnx/file/names.h"
#include "onnx/file/parts.h"

namespace wrapq::exporting {
namespace {

using Kind = Layer::Kind;

/// Ops that compute new values, which an integer-only device would keep rounded.
bool computes_activation(const Node& node) {
  return is_op(&node, {"Add",
                       "Sum",
                       "Mul",
                       "MatMul",
                       "LayerNormalization",
                       "RMSNormalization",
                       "BatchNormalization",
                       "InstanceNormalization",
                       "GroupNormalization",
                       "Softmax",
                       "Gelu",
                       "Relu",
                       "LeakyRelu",
                       "PRelu",
                       "Clip",
                       "Sigmoid",
                       "Tanh",
                       "HardSigmoid",
                       "HardSwish",
                       "Swish",
                       "Mish",
                       "Elu",
                       "Resize",
                       "AveragePool",
                       "GlobalAveragePool"});
}

class SiteFinder {
 public:
  explicit SiteFinder(Parts& parts) : parts_(parts) {
    // Layers choose first, so that each has its module's name.
    for (FileLayer& layer : parts.layers) {
      layer.layer.name = names_.for_layer(*layer.node);
      absorbed_.insert(layer.absorbed.begin(), layer.absorbed.end());
    }
    for (BareLayer& layer : parts.bare) layer.name = names_.for_layer(*layer.node);
  }

  void visit(const Node& node) {
    FileLayer* layer = parts_.layer_at(&node);
    const auto follows_layer = [&](const Name& name) { return learned_.contains(name); };
    if (layer != nullptr ||
        (!is_op(&node, {"Shape", "Size"}) && std::ranges::any_of(values_read_by(node), follows_layer)))
      learned_.insert(node.output().begin(), node.output().end());
    if (layer != nullptr) return add_layer(*layer);
    const auto type = float_type(node.output(0));
    if (type && !absorbed_.contains(&node) && !parts_.weights.is_constant(node.output(0)) &&
        !is_op(&node, {"Identity"}) && (computes_activation(node) || !moves_values(node))) {
      add_op(node, *type, follows_layer(node.output(0)) && computes_activation(node));
    }
  }

  void visit_input(const Name& input) {
    const auto type = float_type(input);
    if (!type) return;
    Site& site = parts_.own_sites.emplace_back(Role::optional);
    site.name = names_.claim(input) + ".output_quantizer";
    parts_.sites.push_back(&site);
    parts_.places_by_value[input] = &parts_.places.emplace_back(Place{&site, input, *type});
  }

 private:
  std::optional<DataType> float_type(const Name& value) const {
    const auto found = parts_.types.find(value);
    if (found == parts_.types.end() || !is_float(found->second.elem_type())) return {};
    return static_cast<DataType>(found->second.elem_type());
  }

  void name(Site& site, const Node& node, const std::string& module, const std::string& last) {
    site.name = module + "." + last;
    site.aliases = {dotted_name(node) + "." + last, node.name() + "." + last};
    parts_.sites.push_back(&site);
  }

  const Place* add(const Place& place, const std::string& module, const std::string& last) {
    name(*place.site, *place.node, module, last);
    const Place* added = &parts_.places.emplace_back(place);
    if (!place.input) parts_.places_by_value[place.value] = added;
    return added;
  }

  /// A runtime merges a Relu with the rounding that follows it.
  Name rectified(const Name& value) const {
    const Node* rectifier = rectifier_after(parts_, value);
    return rectifier != nullptr ? rectifier->output(0) : value;
  }

  void add_layer(FileLayer& found) {
    Layer& layer = found.layer;
    if (layer.kind != Kind::embedding) {
      const auto [first, is_new] =
          first_readers_.try_emplace({found.input(), layer.input_site.channel_axis}, &layer.input_site);
      if (!is_new) layer.input_site.leader = first->second;
      add({&layer.input_site, found.input(), found.type, found.node, 0}, layer.name, "input_quantizer");
    }
    name(layer.weight_site, *found.node, layer.name, "weight_quantizer");
    if (layer.kind == Kind::linear && !found.absorbed.empty()) {
      Site& product = parts_.own_sites.emplace_back(Role::optional);
      add({&product, found.node->output(0), found.type, found.node}, layer.name, "product_quantizer");
    }
    const Name output = rectified(found.output);
    if (output != found.output) {
      Site& unrectified = parts_.own_sites.emplace_back(Role::optional);
      add({&unrectified, found.output, found.type, found.node}, layer.name, "unrectified_quantizer");
    }
    if (!is_inner(output) && layer.kind != Kind::convolution) layer.output_site.role = Role::optional;
    add({&layer.output_site, output, found.type, found.node}, layer.name, "output_quantizer");
  }

  bool has_two_activations(const Node& node) const {
    return node.input_size() == 2 && !parts_.weights.is_constant(node.input(0)) &&
           !parts_.weights.is_constant(node.input(1));
  }

  bool is_convolved(const Name& value) const {
    const Place* place = parts_.place_of(value);
    const FileLayer* layer = place != nullptr ? parts_.layer_at(place->node) : nullptr;
    return layer != nullptr && layer->layer.kind == Kind::convolution;
  }

  /// Whether rounding `value` is safe: it is no output of the model, no masked score and no step of a norm.
  bool is_inner(const Name& value) const {
    const Node* maker = parts_.index.producer(value);
    if (is_op(maker, {"Mul"}) && input_of(*maker, 0) == input_of(*maker, 1)) return false;
    return std::ranges::none_of(parts_.index.readers(value), [&](const Node* reader) {
      return is_op(reader, {"Identity", "Sqrt"}) || (is_op(maker, {"Add"}) && leads_to_softmax(reader));
    });
  }

  bool leads_to_softmax(const Node* node) const {
    while (is_op(node, {"Reshape", "Cast", "Add", "Max", "Where"}))
      node = parts_.index.sole_reader(node->output(0));
    return is_op(node, {"Softmax"});
  }

  /// A runtime fuses a spelled-out GELU or norm only if nothing stands between its steps.
  bool is_step_of_fusion(const Node& node) const {
    const Node* next = parts_.index.sole_reader(node.output(0));
    if (!is_op(&node, {"Add", "Mul"}) || has_two_activations(node)) {
      return is_op(&node, {"Mul"}) && is_op(next, {"Mul"}) && !has_two_activations(*next);
    }
    return is_op(next, {"Erf", "Tanh", "Mul"}) || (is_op(next, {"Add"}) && !has_two_activations(*next));
  }

  /// No placement covers an op that is not `usual`, but an override may name it.
  void add_op(const Node& node, DataType type, bool usual) {
    if (parts_.place_of(node.output(0)) != nullptr) return;
    const std::string module = names_.for_op(node);
    const auto site = [&](Role role) { return &parts_.own_sites.emplace_back(role); };
    const auto operands = [&](Role first, Role second) {
      return std::array{add({site(first), node.input(0), type, &node, 0}, module, "input_quantizer"),
                        add({site(second), node.input(1), type, &node, 1}, module, "other_quantizer")};
    };
    const auto result = [&](const Name& value) {
      const Role role = usual && is_inner(value) && !is_step_of_fusion(node) ? Role::other : Role::optional;
      return add({site(role), value, type, &node}, module, "output_quantizer");
    };
    if (is_op(&node, {"Add", "Sum"}) && has_two_activations(node) &&
        (is_convolved(node.input(0)) || is_convolved(node.input(1)))) {
      const auto terms = operands(Role::optional, Role::optional);
      parts_.residuals.push_back({terms, result(rectified(node.output(0)))});
      return;
    }
    if (usual && is_op(&node, {"MatMul"}) && has_two_activations(node))
      operands(Role::attention, Role::cache);
    result(rectified(node.output(0)));
  }

  Parts& parts_;
  ModuleNames names_;
  std::unordered_set<const Node*> absorbed_;
  /// What depends on a layer. Masks and positions do not.
  std::unordered_set<Name> learned_;
  std::map<std::pair<Name, int64_t>, const Site*> first_readers_;
};

}  // namespace

void find_sites(Parts& parts) {
  SiteFinder finder(parts);
  for (const auto& input : parts.graph.proto.input()) finder.visit_input(input.name());
  for (const Node* node : parts.index.nodes) finder.visit(*node);
}

}  // namespace wrapq::exporting
