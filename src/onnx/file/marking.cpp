#include "onnx/file/marking.h"

#include <algorithm>
#include <limits>
#include <unordered_set>

#include "onnx/operators.h"

namespace wrapq::exporting {
namespace {

using onnx::TensorProto;
using Kind = Layer::Kind;

/// 8-bit integers need no newer opset than any file has been raised to. All other forms came with this one.
constexpr int64_t kOpsetOfOtherForms = 21;

bool needs_newer_opset(const Site* site) {
  if (!site->rounds()) return false;
  const Spec& spec = site->quantizer->spec();
  const Format format = Format::named(spec.format);
  return !format.is_integer() || format.bits > 8 || (format.bits <= 4 && site->is_constant()) ||
         spec.float16_scale || spec.granularity == Granularity::group ||
         spec.granularity == Granularity::token;
}

bool is_changed(const Layer& layer) {
  return layer.input_site.rounds() || layer.weight_site.rounds() || layer.is_transformed();
}

/// Raising the opset makes new nodes, so here a node is known by its first output.
class Marking {
 public:
  Marking(const Parts& parts, Graph& graph) : parts_(parts), graph_(graph) {
    for (const FileLayer& found : parts.layers) {
      if (!is_changed(found.layer)) continue;
      layers_[found.node->output(0)] = &found;
      for (const Node* node : found.absorbed) absorbed_.insert(node->output(0));
      fold_into_norm(found);
    }
    for (const Place& place : parts.places) {
      if (place.input && place.site->rounds()) operands_.emplace(place.node->output(0), &place);
    }
    has_dynamic_input_ = std::ranges::any_of(
        graph.proto.input(), [](const auto& input) { return !has_fixed_shape(input.type().tensor_type()); });
  }

  void mark_inputs() {
    for (const auto& input : graph_.proto.input()) round_for_all(input.name());
  }

  void run(Nodes nodes) {
    for (Node& node : nodes) {
      if (absorbed_.contains(node.output(0))) continue;
      for (Name& input : *node.mutable_input()) input = renamed(replacements_, input);
      for (auto* inner : subgraphs_of(node)) graph_.within(*inner, [&] { run(graph_.take_nodes()); });
      graph_.scope = node.name();
      if (const auto layer = layers_.find(node.output(0)); layer != layers_.end()) {
        const FileLayer& found = *layer->second;
        finish(found.output, rewrite(found, std::move(node)), found.type);
        // Their shape may still be read.
        for (const Node* gone : found.absorbed)
          replacements_[gone->output(0)] = replacements_.at(found.output);
      } else {
        keep(std::move(node));
      }
    }
  }

 private:
  Name floats(const Name& name, const Tensor& values) {
    return graph_.constant(name, values, TensorProto::FLOAT);
  }

  bool is_rounded(const Name& value) const {
    const Place* place = parts_.place_of(value);
    return place != nullptr && place->site->rounds();
  }

  Name append(Node node) {
    Name output = node.output(0);
    *graph_.proto.add_node() = std::move(node);
    return output;
  }

  void keep(Node node) {
    const Name key = node.output(0);
    for (auto [entry, end] = operands_.equal_range(key); entry != end; ++entry) {
      const Place& place = *entry->second;
      const Name x = graph_.widen(node.input(*place.input), place.type);
      node.set_input(*place.input, graph_.narrow(graph_.mark(x, *place.site), place.type));
    }
    for (auto [entry, end] = parameters_.equal_range(key); entry != end; ++entry)
      node.set_input(entry->second.first, entry->second.second);
    round_for_all(append(std::move(node)));
  }

  void round_for_all(const Name& value) {
    if (!is_rounded(value)) return;
    const DataType type = parts_.place_of(value)->type;
    finish(value, graph_.widen(value, type), type);
  }

  /// Lets `y`, which is float32, stand for `value` from here on.
  void finish(const Name& value, Name y, DataType type) {
    if (is_rounded(value)) y = graph_.mark(y, *parts_.place_of(value)->site);
    replacements_[value] = graph_.narrow(y, type);
  }

  /// A norm that only the group reads does the division and the centring for nothing.
  void fold_into_norm(const FileLayer& found) {
    const auto affine = parts_.affines.find(found.input());
    if (affine == parts_.affines.end() || folded_.contains(found.input())) return;
    auto [gain, shift] = affine->second;
    if (is_rounded(found.input()) || is_rounded(gain.node->output(0))) return;
    size_t& count = folded_[found.input()];
    for (const ChannelOp& op : found.layer.input_site.transform) {
      const bool divides = op.kind == ChannelOp::Kind::divide;
      if (!divides && (op.kind != ChannelOp::Kind::subtract || shift.node == nullptr)) break;
      if (divides) gain.values = apply_transform({op}, gain.values);
      if (shift.node != nullptr) shift.values = apply_transform({op}, shift.values);
      ++count;
    }
    for (const auto& [parameter, suffix] : {std::pair{gain, ".gain"}, {shift, ".shift"}}) {
      if (count == 0 || parameter.node == nullptr) continue;
      parameters_.emplace(
          parameter.node->output(0),
          std::pair(parameter.input, floats(found.layer.input_site.name + suffix, parameter.values)));
    }
  }

  /// Zeros keep the leading sizes, which a runtime's fusions further on want to know.
  Name mixed(const Name& x, const Name& matrix, int64_t block, const FileLayer& found) {
    const int64_t width = found.layer.weight.size(1);
    const std::optional<int> rank = parts_.rank_of(found.input());
    Ints whole(std::max(rank.value_or(1), 1) - 1, 0);
    Ints blocks = whole;
    whole.push_back(width);
    blocks.insert(blocks.end(), {rank ? width / block : -1, block});
    const Name product = graph_.add("MatMul", {graph_.add("Reshape", {x, graph_.ints(blocks)}), matrix});
    return graph_.add("Reshape", {product, rank ? graph_.ints(whole) : graph_.add("Shape", {x})});
  }

  Name rounded_input(const FileLayer& found, const Name& value) {
    const Site& site = found.layer.input_site;
    const std::string& group = (site.leader != nullptr ? *site.leader : site).name;
    Name x = graph_.widen(value, found.type);
    for (size_t i = folded_[found.input()]; i < site.transform.size(); ++i) {
      const ChannelOp& op = site.transform[i];
      const bool divides = op.kind == ChannelOp::Kind::divide;
      const Name values =
          floats(fmt::format("{}.transform.{}", group, i), divides ? op.values.reciprocal() : op.values);
      x = op.kind == ChannelOp::Kind::mix ? mixed(x, values, op.values.size(0), found)
                                          : graph_.add(divides ? "Mul" : "Sub", {x, values});
    }
    return site.rounds() ? graph_.mark(x, site) : x;
  }

  /// Gives the layer's output in float32. `node` keeps its name.
  Name rewrite(const FileLayer& found, Node node) {
    const Layer& layer = found.layer;
    Name weight = graph_.constant(layer.name + ".weight", {TensorProto::FLOAT, layer.weight.sizes().vec(),
                                                           [&layer] { return layer.float_weight(); }});
    if (layer.weight_site.rounds()) weight = graph_.mark(weight, layer.weight_site);
    if (layer.kind == Kind::embedding) {
      node.set_input(0, weight);
      return append(std::move(node));
    }
    const Tensor bias_values = layer.weight_site.rounds() ? layer.corrected_bias() : layer.float_bias();
    const int rank = layer.kind == Kind::linear ? parts_.rank_of(found.input()).value_or(0) : 0;
    // With fixed sizes, only a bias of as many axes keeps the product from becoming a Gemm.
    Ints bias_shape(rank > 2 && !has_dynamic_batch(found) ? rank : 1, 1);
    bias_shape.back() = -1;
    const Name bias =
        bias_values.defined() ? floats(layer.name + ".bias", bias_values.reshape(bias_shape)) : "";
    const Name addend = found.addend.empty() ? "" : node.input(2);
    const Name x = rounded_input(found, node.input(0));
    node.clear_input();
    node.add_input(x);
    if (layer.kind != Kind::linear) {
      node.add_input(weight);
      if (!bias.empty()) node.add_input(bias);
      const Name y = append(std::move(node));
      return needs_rounding_before_rectifier(found) ? graph_.mark(y, layer.output_site) : y;
    }
    node.set_op_type("MatMul");
    node.clear_attribute();
    node.add_input(graph_.add("Transpose", {weight}, {{"perm", Ints{1, 0}}}));
    Name y = append(std::move(node));
    if (rank > 2 && (!bias.empty() || has_dynamic_batch(found))) graph_.unmerged_products.insert(y);
    if (y != found.output && is_rounded(y)) y = graph_.mark(y, *parts_.place_of(y)->site);
    if (!bias.empty()) y = graph_.add("Add", {y, bias});
    return addend.empty() ? y : graph_.add("Add", {y, graph_.widen(addend, found.type)});
  }

  bool has_dynamic_batch(const FileLayer& found) const {
    return has_dynamic_input_ && !has_fixed_shape(parts_.types.at(found.input()));
  }

  /// An integer convolution must be followed by its Q, and a Relu between goes only if the Q does its work.
  /// Rounding on both sides of it gives the same values.
  bool needs_rounding_before_rectifier(const FileLayer& found) const {
    const Layer& layer = found.layer;
    const Node* rectifier = rectifier_after(parts_, found.output);
    if (rectifier == nullptr || is_rounded(found.output) || layer.kind != Kind::convolution ||
        !layer.output_site.rounds() || !layer.has_integer_operands() ||
        !layer.target->integer_convolution_output) {
      return false;
    }
    const Quantizer& quantizer = *layer.output_site.quantizer;
    if (quantizer.spec().dynamic || quantizer.scale().numel() != 1) return false;
    const Format format = Format::named(quantizer.spec().format);
    const auto end = [&](float code) {
      return (code - quantizer.zero_point().item<float>()) * quantizer.scale().item<float>();
    };
    const auto bound = [&](int input, float usual) {
      const Tensor values = parts_.weights.floats(input_of(*rectifier, input));
      return values.defined() ? values.item<float>() : usual;
    };
    constexpr float kSlack = std::numeric_limits<float>::epsilon();
    return bound(1, rectifier->op_type() == "Relu" ? 0 : -INFINITY) - end(format.lowest()) > kSlack ||
           end(format.highest()) - bound(2, INFINITY) > kSlack;
  }

  const Parts& parts_;
  Graph& graph_;
  bool has_dynamic_input_ = false;
  std::unordered_map<Name, const FileLayer*> layers_;
  std::unordered_set<Name> absorbed_;
  std::multimap<Name, const Place*> operands_;
  /// The new gains and shifts of norms, with the inputs that they take the place of.
  std::multimap<Name, std::pair<int, Name>> parameters_;
  /// How many ops of its readers' transform a value already has.
  std::unordered_map<Name, size_t> folded_;
  Renames replacements_;
};

}  // namespace

Graph marked_file(const Parts& parts, const Target& target) {
  Graph graph = parts.graph;
  std::unordered_set<const Site*> sites(parts.sites.begin(), parts.sites.end());
  for (const FileLayer& found : parts.layers) {
    if (found.layer.weight_site.rounds() && has_packed_product(found.layer))
      sites.erase(&found.layer.weight_site);
  }
  bound_opset(graph, std::ranges::any_of(sites, needs_newer_opset) ? kOpsetOfOtherForms : 0,
              target.newest_opset);
  // The inputs' markers go before all nodes.
  Nodes nodes = graph.take_nodes();
  Marking marking(parts, graph);
  marking.mark_inputs();
  marking.run(std::move(nodes));
  return graph;
}

}  // namespace wrapq::exporting
