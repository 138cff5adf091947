// Inspections, differences and recovered recipes as text and as JSON.
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/names.h"
#include "wrapq/onnx/inspect.h"

namespace wrapq {
namespace {

using Json = nlohmann::ordered_json;
using Counts = std::vector<std::pair<std::string, int64_t>>;

constexpr size_t kLinesShown = 12;

/// Names in a file need not be UTF-8.
std::string dumped(const Json& json) { return json.dump(2, ' ', false, Json::error_handler_t::replace); }

/// From the most on, and then as they first occur.
template <class Items, class Key>
Counts counted(Items&& items, const Key& key_of) {
  Counts counts;
  for (const auto& item : items) {
    const std::string key = key_of(item);
    const auto found = std::ranges::find(counts, key, &Counts::value_type::first);
    ++(found != counts.end() ? *found : counts.emplace_back(key, 0)).second;
  }
  std::ranges::stable_sort(counts, std::greater(), &Counts::value_type::second);
  return counts;
}

std::string counted_kind(const std::string& kind, int64_t count) {
  const size_t plural = count != 1 ? 0 : kind == "biases" ? 2 : 1;
  return fmt::format("{} {}", count, kind.substr(0, kind.size() - plural));
}

template <class Items, class Line>
std::string section(const std::string& title, const Items& items, const Line& line) {
  if (items.empty()) return "";
  std::string text = "\n" + title + ":";
  for (size_t i = 0; i < items.size() && i < kLinesShown; ++i) text += "\n  " + line(items[i]);
  return items.size() > kLinesShown ? fmt::format("{}\n  and {} more", text, items.size() - kLinesShown)
                                    : text;
}

std::string observer_text(const RecoveredRecipe::ObserverFit& fit) {
  std::vector<std::string> options;
  for (const auto& [name, value] : fit.options) options.push_back(fmt::format("{}={}", name, value));
  return options.empty() ? fit.observer : fmt::format("{} ({})", fit.observer, fmt::join(options, ", "));
}

}  // namespace

std::string QuantizedTensor::form() const {
  const std::string scales = granularity == Granularity::group ? fmt::format("in groups of {}", group_size)
                                                               : "per " + granularity_name(granularity);
  return fmt::format("{} {}{}", type, scales, dynamic ? ", dynamic" : "");
}

Counts Inspection::groups() const {
  return counted(tensors, [](const QuantizedTensor& tensor) { return tensor.kind; });
}

std::string Inspection::summary() const {
  std::vector<std::string> parts;
  for (const auto& [kind, count] : groups()) parts.push_back(counted_kind(kind, count));
  return parts.empty() ? "nothing" : fmt::format("{}", fmt::join(parts, ", "));
}

std::string Inspection::to_string() const {
  std::string text =
      fmt::format("{} quantized tensors{}\n{} Quantize and {} Dequantize nodes, at opset {}, from {}.",
                  tensors.size(), tensors.empty() ? "." : ": " + summary() + ".", quantize_nodes,
                  dequantize_nodes, opset, producer.empty() ? "an unnamed tool" : producer);
  for (const auto& [kind, count] : groups()) {
    std::vector<QuantizedTensor> members;
    std::ranges::copy_if(tensors, std::back_inserter(members),
                         [&](const auto& tensor) { return tensor.kind == kind; });
    const bool symmetric = std::ranges::all_of(members, &QuantizedTensor::symmetric);
    for (const auto& [form, number] :
         counted(members, [](const QuantizedTensor& tensor) { return tensor.form(); }))
      text += fmt::format("\n  {:<32}{}, {}", counted_kind(kind, number), form,
                          symmetric ? "symmetric" : "asymmetric");
  }
  text += "\nLayers in float: " + (float_layers.empty() ? "none" : some_names(float_layers));
  for (const auto& [target, lines] : problems) {
    text += lines.empty() ? fmt::format("\nFor {}: no problem found", target)
                          : section("For " + target, lines, [](const std::string& line) { return line; });
  }
  for (const auto& [key, value] : metadata) {
    if (key != "wrapq.recipe") text += fmt::format("\n{}: {}", key, value);
  }
  return metadata.contains("wrapq.recipe") ? text + "\nRecipe: " + metadata.at("wrapq.recipe") : text;
}

std::string Inspection::to_json() const {
  Json json{{"producer", producer},
            {"opset", opset},
            {"quantize_nodes", quantize_nodes},
            {"dequantize_nodes", dequantize_nodes},
            {"summary", summary()},
            {"groups", Json::object()},
            {"tensors", Json::array()},
            {"float_layers", float_layers},
            {"problems", problems},
            {"metadata", metadata}};
  for (const auto& [kind, count] : groups()) json["groups"][kind] = count;
  for (const QuantizedTensor& tensor : tensors) {
    const bool has_one_scale = tensor.scale.defined() && tensor.scale.numel() == 1;
    json["tensors"].push_back({{"name", tensor.name},
                               {"kind", tensor.kind},
                               {"type", tensor.type},
                               {"granularity", granularity_name(tensor.granularity)},
                               {"group_size", tensor.group_size},
                               {"symmetric", tensor.symmetric},
                               {"dynamic", tensor.dynamic},
                               {"scale", has_one_scale ? Json(tensor.scale.item<float>()) : Json()}});
  }
  return dumped(json);
}

std::string FileDiff::to_string() const {
  const auto line = [](const Difference& difference) {
    return fmt::format("{}: {} in the first, {} in the second", difference.place, difference.first,
                       difference.second);
  };
  const std::string head = same_layout() ? fmt::format("The same layout, in {} places.", matched)
                                         : fmt::format("The layouts differ in {} places, and agree in {}.",
                                                       layout.size(), matched);
  return head + section("Layout", layout, line) + section("Forms", forms, line) +
         (scales.empty() && matched > 0 ? "\nThe scales there are the same." : "") +
         section("Scales, the second over the first", scales, [](const ScaleDifference& scale) {
           return fmt::format("{:>8.4f}  {}", scale.ratio, scale.place);
         });
}

std::string FileDiff::to_json() const {
  Json json{{"same_layout", same_layout()}, {"matched", matched}};
  for (const auto& [key, differences] : {std::pair{"layout", &layout}, {"forms", &forms}}) {
    json[key] = Json::array();
    for (const Difference& entry : *differences)
      json[key].push_back({{"place", entry.place}, {"first", entry.first}, {"second", entry.second}});
  }
  json["scales"] = Json::array();
  for (const ScaleDifference& entry : scales)
    json["scales"].push_back({{"place", entry.place}, {"ratio", entry.ratio}});
  return dumped(json);
}

std::string RecoveredRecipe::to_string() const {
  const std::string head = unreproduced.empty()
                               ? "This recipe gives the file's layout"
                               : "This recipe gives the file's layout but for " + some_names(unreproduced);
  return head + ": " + recipe.to_json() +
         section("Observers, by how far their scales are from the file's", observers,
                 [](const ObserverFit& fit) {
                   return fmt::format("{:>7.3f}%  {}", 100 * fit.error, observer_text(fit));
                 });
}

std::string RecoveredRecipe::to_json() const {
  Json json{{"recipe", Json::parse(recipe.to_json())},
            {"unreproduced", unreproduced},
            {"observers", Json::array()}};
  for (const ObserverFit& fit : observers)
    json["observers"].push_back({{"observer", fit.observer}, {"options", fit.options}, {"error", fit.error}});
  return dumped(json);
}

}  // namespace wrapq
