#include "core/state.h"

#include <ATen/ops/zeros_like.h>

#include <cmath>
#include <map>

#include "core/names.h"

namespace wrapq {
namespace {

constexpr std::array<std::string_view, 4> kChannelOpNames{"divide", "subtract", "mix", "replace"};

class StateWriter {
 public:
  /// The name under which the tensor is kept. One that many layers share is kept once.
  Json tensor(const std::string& name, const Tensor& values) {
    if (!values.defined()) return {};
    const auto [entry, is_new] = names_.try_emplace(values.unsafeGetTensorImpl(), name);
    if (is_new) tensors[name] = values;
    return entry->second;
  }

  Json transform(const std::string& name, const Transform& ops) {
    Json json = Json::array();
    for (const ChannelOp& op : ops) {
      json.push_back({{"kind", kChannelOpNames.at(static_cast<size_t>(op.kind))},
                      {"values", tensor(fmt::format("{}.{}", name, json.size()), op.values)},
                      {"stride", op.stride}});
    }
    return json;
  }

  Json quantizer(const Quantizer& source) {
    Json json{{"spec", spec_to_json(source.spec())},
              {"aliases", source.aliases},
              {"enabled", source.enabled},
              {"frozen", source.frozen()}};
    if (source.scale().defined()) {
      const Tensor half = source.scale().to(at::kHalf);
      json["scale"] =
          tensor(source.name() + ".scale", half.to(at::kFloat).equal(source.scale()) ? half : source.scale());
      if (source.zero_point().any().item<bool>())
        json["zero_point"] = tensor(source.name() + ".zero_point", source.zero_point());
    }
    if (source.has_codes()) {
      json["codes"] = tensor(source.name() + ".codes", source.packed_codes());
      json["shape"] = source.shape();
    }
    return json;
  }

  TensorMap tensors;

 private:
  std::map<const void*, std::string> names_;
};

class StateReader {
 public:
  explicit StateReader(const State& state) : state_(state) {}

  Tensor tensor(const Json& name) const {
    if (name.is_null()) return {};
    const auto found = state_.tensors.find(name.get<std::string>());
    if (found == state_.tensors.end()) fail("the tensor {} is missing.", name.dump());
    return found->second;
  }

  Transform transform(const Json& json) const {
    Transform ops;
    for (const Json& op : json) {
      ops.push_back(
          {enum_named<ChannelOp::Kind>("transform", kChannelOpNames, op.at("kind").get<std::string>()),
           tensor(op.at("values")), op.at("stride").get<int64_t>()});
      const ChannelOp& read = ops.back();
      const int64_t axes = read.kind == ChannelOp::Kind::mix ? 2 : 1;
      if (!read.values.defined() || read.values.dim() != axes || read.values.numel() == 0 ||
          read.stride < 1) {
        fail("the transform {} is malformed.", op.dump());
      }
    }
    return ops;
  }

  /// Reuses the site's quantizer if it is the one named, since users may hold it.
  std::shared_ptr<Quantizer> quantizer(const std::string& name, const std::shared_ptr<Quantizer>& present) {
    auto& result = quantizers_[name];
    if (result) return result;
    const Json& json = state_.json.at("quantizers").at(name);
    const Spec spec = spec_from_json(json.at("spec"));
    result = present && present->name() == name ? present : std::make_shared<Quantizer>(name, spec);
    result->set_spec(spec);
    result->aliases = json.at("aliases").get<std::vector<std::string>>();
    result->enabled = json.at("enabled").get<bool>();
    if (json.contains("scale")) {
      const Tensor scale = tensor(json["scale"]).to(at::kFloat);
      result->set_scaling({scale, json.contains("zero_point") ? tensor(json["zero_point"])
                                                              : at::zeros_like(scale, at::kInt)});
    }
    if (json.contains("codes"))
      result->set_packed_codes(tensor(json["codes"]), json.at("shape").get<std::vector<int64_t>>());
    if (json.at("frozen").get<bool>()) result->freeze();
    return result;
  }

 private:
  const State& state_;
  std::map<std::string, std::shared_ptr<Quantizer>> quantizers_;
};

template <class Part>
Part& part_named(const std::map<std::string, Part*>& parts, const std::string& name) {
  const auto found = parts.find(name);
  if (found == parts.end()) fail("the model has no '{}', so it is not the one that was saved.", name);
  return *found->second;
}

template <class Part>
std::map<std::string, Part*> parts_by_name(const std::vector<Part*>& parts) {
  std::map<std::string, Part*> result;
  for (Part* part : parts) result[part->name] = part;
  return result;
}

}  // namespace

State capture_state(const std::vector<Site*>& sites, const std::vector<Layer*>& layers) {
  StateWriter writer;
  Json quantizers = Json::object();
  Json site_states = Json::object();
  Json layer_states = Json::object();
  for (const Site* site : sites) {
    const Quantizer* quantizer = site->quantizer.get();
    if (quantizer != nullptr && !quantizers.contains(quantizer->name()))
      quantizers[quantizer->name()] = writer.quantizer(*quantizer);
    site_states[site->name] = {{"quantizer", quantizer != nullptr ? Json(quantizer->name()) : Json()},
                               {"transform", writer.transform(site->name + ".transform", site->transform)}};
  }
  for (const Layer* layer : layers) {
    layer_states[layer->name] = {
        {"shape", layer->weight.sizes().vec()},
        {"input_transform", writer.transform(layer->name + ".input_transform", layer->input_transform)},
        {"output_transform", writer.transform(layer->name + ".output_transform", layer->output_transform)},
        {"bias_offset", writer.tensor(layer->name + ".bias_offset", layer->bias_offset)},
        {"bias_correction", writer.tensor(layer->name + ".bias_correction", layer->bias_correction)}};
  }
  return {{{"quantizers", quantizers}, {"sites", site_states}, {"layers", layer_states}},
          std::move(writer.tensors)};
}

void restore_state(Model& model, const State& state) {
  StateReader reader(state);
  const auto sites = parts_by_name(model.sites());
  const auto layers = parts_by_name(model.layers());
  for (const auto& item : state.json.at("sites").items()) {
    Site& site = part_named(sites, item.key());
    const Json& name = item.value().at("quantizer");
    site.quantizer = name.is_null() ? nullptr : reader.quantizer(name.get<std::string>(), site.quantizer);
    site.transform = reader.transform(item.value().at("transform"));
  }
  for (const auto& item : state.json.at("layers").items()) {
    Layer& layer = part_named(layers, item.key());
    const Json& json = item.value();
    const Quantizer* quantizer = layer.weight_site.quantizer.get();
    const bool has_codes = quantizer != nullptr && quantizer->has_codes();
    if (json.at("shape") != Json(layer.weight.sizes().vec()) ||
        (has_codes && layer.weight.sizes() != quantizer->shape())) {
      fail("the weight of '{}' is {}, and was saved as {}.", layer.name,
           Json(layer.weight.sizes().vec()).dump(), json["shape"].dump());
    }
    layer.input_transform = reader.transform(json.at("input_transform"));
    layer.output_transform = reader.transform(json.at("output_transform"));
    layer.bias_offset = reader.tensor(json.at("bias_offset"));
    layer.bias_correction = reader.tensor(json.at("bias_correction"));
    if (has_codes) layer.mark_rounded();
  }
}

Json notes_to_json(const std::vector<StepNote>& notes) {
  Json json = Json::array();
  for (const StepNote& note : notes) {
    json.push_back({{"step", note.step},
                    {"place", note.place},
                    {"applied", note.applied},
                    {"detail", note.detail},
                    {"error_before", note.error_before},
                    {"error_after", note.error_after}});
  }
  return json;
}

std::vector<StepNote> notes_from_json(const Json& json) {
  // JSON has no NaN or infinity, and holds null for them.
  const auto number = [](const Json& value) { return value.is_null() ? std::nan("") : value.get<double>(); };
  std::vector<StepNote> notes;
  for (const Json& note : json) {
    notes.push_back({note.at("step").get<std::string>(), note.at("place").get<std::string>(),
                     note.at("applied").get<bool>(), note.at("detail").get<std::string>(),
                     number(note.at("error_before")), number(note.at("error_after"))});
  }
  return notes;
}

}  // namespace wrapq
