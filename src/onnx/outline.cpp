#include "onnx/outline.h"

#include <algorithm>
#include <map>

#include "onnx/file/opsets.h"
#include "onnx/file/reader.h"
#include "wrapq/core/error.h"

namespace wrapq::exporting {
namespace {

using onnx::TensorProto;

constexpr std::string_view kOutlineDomain = "wrapq";
constexpr int64_t kOutlineOpset = 21;

bool stands_for(const Node& node, std::string_view what) {
  return node.domain() == kOutlineDomain && node.op_type() == what;
}

template <class Part>
const Part& part_for(const std::map<std::string, const Part*>& parts, const Node& node) {
  const auto* name = find_attribute(node, "name");
  const auto found = name != nullptr ? parts.find(name->s()) : parts.end();
  if (found == parts.end() || node.input_size() != 1)
    fail("export_onnx: the outline's node '{}' stands for no part of this model.", node.name());
  return *found->second;
}

bool same_ops(const Transform& first, const Transform& second) {
  return std::ranges::equal(first, second, [](const ChannelOp& a, const ChannelOp& b) {
    return a.kind == b.kind && a.values.equal(b.values);
  });
}

/// An exporter's notes hold paths and addresses, which differ from run to run. Module paths name the nodes.
void drop_exporter_notes(Graph& graph) {
  erase_messages(*graph.header.mutable_opset_import(),
                 [](const auto& opset) { return opset.domain() == kOutlineDomain; });
  for (onnx::GraphProto* part : all_graphs(graph.proto)) {
    part->clear_metadata_props();
    for (auto& value : *part->mutable_input()) value.clear_metadata_props();
    for (auto& value : *part->mutable_output()) value.clear_metadata_props();
    for (Node& node : *part->mutable_node()) {
      erase_messages(*node.mutable_metadata_props(),
                     [](const auto& entry) { return entry.key() != "pkg.torch.onnx.name_scopes"; });
    }
  }
}

/// The exporter has just written these, and inference would stop at the outline's own nodes.
ValueTypes stated_types(Graph& graph) {
  ValueTypes types;
  for (const onnx::GraphProto* part : all_graphs(graph.proto)) {
    for (const auto* values : {&part->input(), &part->value_info(), &part->output()}) {
      for (const auto& value : *values) types[value.name()] = value.type().tensor_type();
    }
    for (const Node& node : part->node()) {
      if (is_op(&node, {"Identity"}) && types.contains(node.output(0)))
        types.try_emplace(node.input(0), types.at(node.output(0)));
    }
  }
  return types;
}

class OutlineFilling {
 public:
  OutlineFilling(Model& model, Graph& graph) : graph_(graph), types_(stated_types(graph)) {
    for (const Layer* layer : model.layers()) layers_[layer->name] = layer;
    for (const Site* site : model.sites()) sites_[site->name] = site;
    const Index index(graph.proto.node());
    for (const Node* node : index.nodes) {
      if (stands_for(*node, "Layer") && !inputs_.contains(node->input(0))) plan_input(index, *node);
    }
  }

  void run() {
    for (Node& node : graph_.take_nodes()) {
      if (const auto found = parameters_.find(node.output(0)); found != parameters_.end()) {
        for (const auto& [input, name] : found->second) node.set_input(input, name);
      }
      for (auto* inner : subgraphs_of(node)) graph_.within(*inner, [&] { run(); });
      if (stands_for(node, "Layer")) {
        replacements_[node.output(0)] = fill_layer(node);
      } else if (stands_for(node, "Site")) {
        replacements_[node.output(0)] = fill_site(node);
      } else {
        for (Name& input : *node.mutable_input()) input = renamed(replacements_, input);
        *graph_.proto.add_node() = std::move(node);
      }
    }
  }

 private:
  /// What is known of a value that layers read.
  struct Input {
    /// How many ops of its readers' transform the norm that makes it does.
    size_t folded = 0;
    /// The site that names the transform's constants, so that readers which share one share its nodes.
    const Site* first = nullptr;
  };

  Name floats(const Name& name, const Tensor& values) {
    return graph_.constant(name, values, TensorProto::FLOAT);
  }

  Tensor stored_vector(const Name& name, int64_t width) const {
    const auto found = graph_.constants.find(name);
    const bool fits = found != graph_.constants.end() && found->second.type == TensorProto::FLOAT &&
                      found->second.dims == Ints{width};
    return fits ? found->second.load() : Tensor();
  }

  /// A norm that only one group reads does the division and the centring for nothing.
  void plan_input(const Index& index, const Node& reader) {
    const Layer& layer = part_for(layers_, reader);
    const Transform& transform = layer.input_site.transform;
    Input& input = inputs_[reader.input(0)] = {.first = &layer.input_site};
    const Node* norm = index.producer(reader.input(0));
    const bool is_alone = std::ranges::all_of(index.readers(reader.input(0)), [&](const Node* other) {
      return stands_for(*other, "Layer") &&
             same_ops(part_for(layers_, *other).input_site.transform, transform);
    });
    if (transform.empty() || !is_alone || !is_op(norm, {"LayerNormalization", "Mul"})) return;
    const int64_t width = layer.weight.size(1);
    const int gain_input = is_op(norm, {"Mul"}) && !graph_.constants.contains(norm->input(1)) ? 0 : 1;
    Tensor gain = stored_vector(norm->input(gain_input), width);
    Tensor shift = stored_vector(input_of(*norm, 2), width);
    if (!gain.defined() || shift.defined() == input_of(*norm, 2).empty()) return;
    for (const ChannelOp& op : transform) {
      const bool divides = op.kind == ChannelOp::Kind::divide;
      if (!divides && (op.kind != ChannelOp::Kind::subtract || !shift.defined())) break;
      if (divides) gain = apply_transform({op}, gain);
      if (shift.defined()) shift = apply_transform({op}, shift);
      ++input.folded;
    }
    // A layer that is called twice may follow two norms.
    const Name stem = norm->name() + ".folded";
    parameters_[norm->output(0)][gain_input] = floats(stem + ".gain", gain);
    if (shift.defined()) parameters_[norm->output(0)][2] = floats(stem + ".shift", shift);
  }

  const onnx::TypeProto_Tensor& type_of(const Name& value) const {
    const auto found = types_.find(value);
    if (found == types_.end() || !found->second.has_shape())
      fail("export_onnx: the outline does not say the type and the rank of '{}'.", value);
    return found->second;
  }

  Name marked(const Name& x, const Site& site) { return site.rounds() ? graph_.mark(x, site) : x; }

  Name fill_site(const Node& node) {
    const Site& site = part_for(sites_, node);
    const auto type = static_cast<DataType>(type_of(node.output(0)).elem_type());
    graph_.scope = parent_path(site.name);
    const Name x = site.constant != nullptr ? floats(graph_.scope + ".gain", site.constant->detach().cpu())
                                            : graph_.widen(renamed(replacements_, node.input(0)), type);
    return graph_.narrow(marked(x, site), type);
  }

  Name transformed(Name x, const Layer& layer, const Input& input, int rank) {
    const Transform& transform = layer.input_site.transform;
    const Site& owner = same_ops(transform, input.first->transform) ? *input.first : layer.input_site;
    for (size_t i = input.folded; i < transform.size(); ++i) {
      const ChannelOp& op = transform[i];
      const Name values = floats(fmt::format("{}.transform.{}", owner.name, i), op.values);
      if (op.kind != ChannelOp::Kind::mix) {
        x = graph_.add(op.kind == ChannelOp::Kind::divide ? "Div" : "Sub", {x, values});
        continue;
      }
      // Zeros keep the leading sizes.
      const int64_t width = layer.weight.size(1);
      Ints whole(rank - 1, 0);
      Ints blocks = whole;
      whole.push_back(width);
      blocks.insert(blocks.end(), {width / op.values.size(0), op.values.size(0)});
      const Name product = graph_.add("MatMul", {graph_.add("Reshape", {x, graph_.ints(blocks)}), values});
      x = graph_.add("Reshape", {product, graph_.ints(whole)});
    }
    return x;
  }

  Name weight_of(const Layer& layer) {
    // A tied weight is stored once, unless steps have changed it for one layer.
    const void* key =
        layer.is_transformed() ? static_cast<const void*>(&layer) : layer.weight.unsafeGetTensorImpl();
    const auto load = [&layer] { return layer.float_weight().detach().cpu(); };
    const Name& name = weight_names_.try_emplace(key, layer.name + ".weight").first->second;
    return marked(graph_.constant(name, {TensorProto::FLOAT, layer.weight.sizes().vec(), load}),
                  layer.weight_site);
  }

  Name product(const Name& x, const Layer& layer, const Tensor& bias, const onnx::TensorShapeProto& shape) {
    Name y = graph_.add("MatMul", {x, graph_.add("Transpose", {weight_of(layer)}, {{"perm", Ints{1, 0}}})});
    const int rank = shape.dim_size();
    const bool is_fixed =
        std::ranges::all_of(shape.dim(), [](const auto& dim) { return dim.has_dim_value(); });
    if (rank > 2 && (bias.defined() || !is_fixed)) graph_.unmerged_products.insert(y);
    if (!bias.defined()) return y;
    // With fixed sizes, only a bias of as many axes keeps the product from becoming a Gemm.
    Ints sizes(rank > 2 && is_fixed ? rank : 1, 1);
    sizes.back() = -1;
    const Name name = layer.name + (sizes.size() == 1 ? ".bias" : fmt::format(".bias.{}d", rank));
    return graph_.add("Add", {y, floats(name, bias.reshape(sizes))});
  }

  Name convolution(const Name& x, const Layer& layer, const Tensor& bias, const Node& node) {
    const Layer::Window& window = layer.window;
    std::vector<Attribute> attributes = {{"kernel_shape", layer.weight.sizes().slice(2).vec()},
                                         {"strides", window.stride},
                                         {"pads", window.padding},
                                         {"dilations", window.dilation},
                                         {"group", window.groups}};
    const bool transposed = layer.kind == Layer::Kind::transposed_convolution;
    if (transposed)
      attributes.push_back(
          {"output_padding", ints_attribute(node, "output_padding", Ints(window.stride.size()))});
    std::vector inputs{x, weight_of(layer)};
    if (bias.defined()) inputs.push_back(floats(layer.name + ".bias", bias));
    return graph_.add(transposed ? "ConvTranspose" : "Conv", inputs, attributes);
  }

  Name fill_layer(const Node& node) {
    const Layer& layer = part_for(layers_, node);
    const onnx::TypeProto_Tensor& result = type_of(node.output(0));
    const auto type = static_cast<DataType>(result.elem_type());
    graph_.scope = layer.name;
    Name x = renamed(replacements_, node.input(0));
    if (layer.kind == Layer::Kind::embedding)
      return graph_.narrow(marked(graph_.add("Gather", {weight_of(layer), x}), layer.output_site), type);
    x = transformed(graph_.widen(x, type), layer, inputs_.at(node.input(0)), result.shape().dim_size());
    x = marked(x, layer.input_site);
    Tensor bias = layer.weight_site.rounds() ? layer.corrected_bias() : layer.float_bias();
    if (bias.defined()) bias = bias.detach().cpu();
    x = layer.kind == Layer::Kind::linear ? product(x, layer, bias, result.shape())
                                          : convolution(x, layer, bias, node);
    return graph_.narrow(marked(x, layer.output_site), type);
  }

  Graph& graph_;
  const ValueTypes types_;
  std::map<std::string, const Layer*> layers_;
  std::map<std::string, const Site*> sites_;
  std::unordered_map<Name, Input> inputs_;
  /// The new gains and shifts of norms, by the norm's output and the input that they take the place of.
  std::unordered_map<Name, std::map<int, Name>> parameters_;
  std::unordered_map<const void*, Name> weight_names_;
  Renames replacements_;
};

}  // namespace

Graph marked_outline(Model& model, const std::filesystem::path& path) {
  Graph graph = read_model(path, kOutlineOpset).graph;
  for (Layer* layer : model.layers()) {
    if (layer->weight_site.rounds()) layer->refresh_codes();
  }
  OutlineFilling(model, graph).run();
  drop_exporter_notes(graph);
  return graph;
}

}  // namespace wrapq::exporting
