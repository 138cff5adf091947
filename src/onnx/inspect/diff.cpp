// Matches the roundings of two files by where they stand in the graph.
#include <ATen/TensorOperators.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "onnx/inspect/survey.h"

namespace wrapq {
namespace {

using exporting::FileLayer;
using exporting::is_op;
using exporting::Name;
using exporting::Node;
using exporting::Rounding;
using exporting::Survey;

/// An operand of a node.
struct Slot {
  std::string place;
  /// Null for a float one.
  const Rounding* rounding = nullptr;
  /// A layer's input and weight are listed even in float, so a file without the slot lacks the layer.
  bool is_of_layer = false;
  /// A bias or a gain.
  bool is_minor = false;
};

/// The slots of a file, under keys that hold no name.
class Layout {
 public:
  explicit Layout(const Survey& survey) : survey_(survey) {
    for (const Node* node : survey.parts.index.nodes) {
      int depth = 0;
      for (const Name& input : exporting::values_read_by(*node)) depth = std::max(depth, depths_[input]);
      const FileLayer* layer = survey.layer_at(node);
      for (const Name& output : node->output()) depths_[output] = depth + (layer != nullptr ? 1 : 0);
      if (layer != nullptr) add_layer(*layer, depth);
      if (layer == nullptr && !exporting::moves_values(*node) && !is_op(node, {"Shape", "Size"}))
        add_op(*node, depth);
    }
  }

  std::map<std::string, Slot> slots;
  std::vector<std::string> order;

 private:
  /// Tells apart layers that stand side by side, such as those for queries, keys and values.
  std::string role_of(const FileLayer& layer) const {
    constexpr int kLongestWay = 32;
    Name value = layer.output;
    for (int step = 0; step < kLongestWay; ++step) {
      const auto uses = survey_.uses_of(value);
      if (uses.empty() || survey_.layer_at(uses.front().first) != nullptr) break;
      const auto [node, input] = uses.front();
      if (is_op(node, {"MatMul"}) && survey_.parts.layer_at(node) == nullptr)
        return is_attention_output(survey_, node) ? "values" : input == 0 ? "queries" : "keys";
      value = node->output(0);
    }
    return "";
  }

  void add(const std::string& key, Slot slot) {
    order.push_back(fmt::format("{} #{}", key, repeats_[key]++));
    slots[order.back()] = std::move(slot);
  }

  void add_layer(const FileLayer& found, int depth) {
    const Layer& layer = found.layer;
    const std::string key = fmt::format("{} {} {} {}", depth, std::to_underlying(layer.kind),
                                        fmt::join(layer.weight.sizes(), "x"), role_of(found));
    add(key + " weight", {"the weight of " + layer.name, survey_.weight_of(found), true});
    if (layer.kind == Layer::Kind::embedding) return;
    add(key + " input", {"the input of " + layer.name, survey_.input_of(found), true});
    const Rounding* bias = survey_.roundings.at(*found.node, 2);
    add(key + " bias", {"the bias of " + layer.name, bias, false, true});
  }

  void add_op(const Node& node, int depth) {
    for (int input = 0; input < node.input_size(); ++input) {
      const Rounding* rounding = survey_.roundings.at(node, input);
      if (rounding == nullptr) continue;
      const bool is_constant = survey_.parts.weights.is_constant(rounding->value);
      const bool is_output = is_op(&node, {"Identity"});
      add(fmt::format("{} {} {} {}", depth, node.op_type(), is_constant,
                      is_op(&node, {"Add", "Mul"}) ? 0 : input),
          {is_output ? "the output " + node.output(0) : fmt::format("input {} of {}", input, node.name()),
           rounding, false, is_constant});
    }
  }

  const Survey& survey_;
  std::unordered_map<Name, int> depths_;
  std::unordered_map<std::string, int> repeats_;
};

/// `with_sign` tells apart types that hold the same grids.
std::string form_of(const Slot* slot, bool with_sign) {
  if (slot == nullptr || slot->rounding == nullptr) return "float";
  const Rounding& rounding = *slot->rounding;
  QuantizedTensor tensor{.type = type_name(rounding),
                         .granularity = rounding.granularity,
                         .group_size = rounding.group_size,
                         .dynamic = rounding.dynamic};
  if (!with_sign && tensor.type.starts_with('U')) tensor.type.erase(0, 1);
  return tensor.form();
}

void compare_scales(const Slot& first, const Slot& second, FileDiff& result) {
  constexpr double kLeastDifference = 1e-4;
  const Tensor& a = first.rounding->scale;
  const Tensor& b = second.rounding->scale;
  if (!a.defined() || !b.defined() || a.numel() != b.numel() || a.numel() == 0) return;
  const Tensor logs = (b / a).abs().log().nan_to_num(0);
  const auto furthest = logs[logs.abs().argmax().item<int64_t>()].item<double>();
  if (std::abs(furthest) > kLeastDifference) result.scales.push_back({first.place, std::exp(furthest)});
}

void compare_slots(const Slot* first, const Slot* second, FileDiff& result) {
  const Slot& either = first != nullptr ? *first : *second;
  if (either.is_of_layer && (first == nullptr || second == nullptr)) {
    const auto shown = [](const Slot* slot) {
      return slot != nullptr ? form_of(slot, true) : "no such layer";
    };
    return result.layout.push_back({either.place, shown(first), shown(second)});
  }
  const FileDiff::Difference difference{either.place, form_of(first, true), form_of(second, true)};
  const bool is_alike = form_of(first, false) == form_of(second, false);
  if (difference.first != difference.second)
    (is_alike || either.is_minor ? result.forms : result.layout).push_back(difference);
  if (!is_alike || either.is_minor || first == nullptr || first->rounding == nullptr) return;
  ++result.matched;
  compare_scales(*first, *second, result);
}

/// One zero point can lie in the middle by chance, so symmetry is judged of a whole file.
void compare_symmetry(const std::array<const Survey*, 2>& surveys, FileDiff& result) {
  for (const bool of_weights : {true, false}) {
    std::array<std::string, 2> found;
    for (size_t i = 0; i < found.size(); ++i) {
      for (const FileLayer& layer : surveys[i]->parts.layers) {
        const Rounding* rounding = of_weights ? surveys[i]->weight_of(layer) : surveys[i]->input_of(layer);
        if (rounding == nullptr || found[i] == "asymmetric") continue;
        found[i] = rounding->is_symmetric() ? "symmetric" : "asymmetric";
      }
    }
    if (!found[0].empty() && !found[1].empty() && found[0] != found[1])
      result.layout.push_back({of_weights ? "the weights" : "the layers' inputs", found[0], found[1]});
  }
}

}  // namespace

FileDiff diff(const std::filesystem::path& first, const std::filesystem::path& second) {
  const Survey first_survey(first);
  const Survey second_survey(second);
  const Layout a(first_survey);
  const Layout b(second_survey);
  FileDiff result;
  compare_symmetry({&first_survey, &second_survey}, result);
  for (const std::string& key : a.order)
    compare_slots(&a.slots.at(key), b.slots.contains(key) ? &b.slots.at(key) : nullptr, result);
  for (const std::string& key : b.order) {
    if (!a.slots.contains(key)) compare_slots(nullptr, &b.slots.at(key), result);
  }
  std::ranges::stable_sort(result.scales, std::greater(),
                           [](const auto& scale) { return std::abs(std::log(scale.ratio)); });
  return result;
}

}  // namespace wrapq
