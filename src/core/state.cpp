#include "core/state.h"

#include <ATen/ops/zeros_like.h>

#include <cmath>
#include <limits>
#include <map>
#include <set>

#include "core/names.h"

namespace wrapq {
namespace {

constexpr std::array<std::string_view, 4> kChannelOpNames{"divide", "subtract", "mix", "replace"};

/// Adds a key that the object is known to lack. Its own operators would search it first.
Json& append_key(Json& object, const std::string& key, Json value) {
  return object.get_ref<Json::object_t&>().emplace_back(key, std::move(value)).second;
}

std::map<std::string, const Json*> values_by_key(const Json& object) {
  std::map<std::string, const Json*> values;
  for (const auto& item : object.items()) values[item.key()] = &item.value();
  return values;
}

/// An object that grows would copy all that it holds, since its keys cannot be moved.
Json object_with_room(size_t keys) {
  Json object = Json::object();
  object.get_ref<Json::object_t&>().reserve(keys);
  return object;
}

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

  Json quantizer(const Quantizer& source, bool with_observations) {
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
    if (source.training) json["log_gain"] = tensor(source.name() + ".log_gain", source.log_gain);
    if (with_observations && !source.scale().defined()) {
      for (const auto& [key, values] : source.state())
        json["observed"][key] = tensor(fmt::format("{}.observed.{}", source.name(), key), values);
    }
    return json;
  }

  TensorMap tensors;

 private:
  std::map<const void*, std::string> names_;
};

class StateReader {
 public:
  explicit StateReader(const State& state)
      : state_(state), stored_(values_by_key(state.json.at("quantizers"))) {}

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
           tensor(op.at("values")), whole_number(op.at("stride"), "stride")});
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
    if (!stored_.contains(name)) fail("the quantizer '{}' is missing.", name);
    const Json& json = *stored_.at(name);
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
    if (json.contains("codes")) {
      std::vector<int64_t> shape;
      for (const Json& size : json.at("shape")) shape.push_back(whole_number(size, "shape"));
      result->set_packed_codes(tensor(json["codes"]), std::move(shape));
    }
    if (json.at("frozen").get<bool>()) result->freeze();
    result->training = json.contains("log_gain");
    if (result->training) result->log_gain = tensor(json["log_gain"]);
    if (json.contains("observed")) {
      TensorMap observed;
      for (const auto& item : json["observed"].items()) observed[item.key()] = tensor(item.value());
      result->merge(observed);
    }
    return result;
  }

 private:
  const State& state_;
  std::map<std::string, const Json*> stored_;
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

/// What was found out of a model's structure. A flag that is not set is left out.
constexpr std::array<std::pair<const char*, bool Site::*>, 2> kSiteFlags{
    {{"overridden", &Site::overridden}, {"skipped", &Site::skipped}}};
constexpr std::array<std::pair<const char*, bool Layer::*>, 4> kLayerFlags{
    {{"is_read_directly", &Layer::is_read_directly},
     {"has_run", &Layer::has_run},
     {"follows_gain", &Layer::follows_gain},
     {"follows_shift", &Layer::follows_shift}}};

template <class Flags, class Part>
void write_flags(const Flags& flags, const Part& part, Json& json) {
  for (const auto& [key, flag] : flags) {
    if (part.*flag) json[key] = true;
  }
}

template <class Flags, class Part>
void read_flags(const Flags& flags, const Json& json, Part& part) {
  for (const auto& [key, flag] : flags) part.*flag = json.value(key, false);
}

}  // namespace

State capture_state(const std::vector<Site*>& sites, const std::vector<Layer*>& layers,
                    bool with_observations) {
  StateWriter writer;
  const std::set<const Site*> captured(sites.begin(), sites.end());
  std::set<const Quantizer*> written{nullptr};
  Json quantizers = object_with_room(sites.size());
  Json site_states = object_with_room(sites.size());
  Json layer_states = object_with_room(layers.size());
  for (const Site* site : sites) {
    const Quantizer* quantizer = site->quantizer.get();
    if (written.insert(quantizer).second)
      append_key(quantizers, quantizer->name(), writer.quantizer(*quantizer, with_observations));
    Json& json = append_key(site_states, site->name,
                            {{"quantizer", quantizer != nullptr ? Json(quantizer->name()) : Json()},
                             {"transform", writer.transform(site->name + ".transform", site->transform)}});
    write_flags(kSiteFlags, *site, json);
    if (captured.contains(site->leader)) json["leader"] = site->leader->name;
    // JSON has no infinity.
    if (site->clip)
      json["clip"] = {site->clip->first,
                      std::min<double>(site->clip->second, std::numeric_limits<float>::max())};
  }
  for (const Layer* layer : layers) {
    Json& json = append_key(
        layer_states, layer->name,
        {{"shape", layer->weight.sizes().vec()},
         {"input_transform", writer.transform(layer->name + ".input_transform", layer->input_transform)},
         {"output_transform", writer.transform(layer->name + ".output_transform", layer->output_transform)},
         {"bias_offset", writer.tensor(layer->name + ".bias_offset", layer->bias_offset)},
         {"bias_correction", writer.tensor(layer->name + ".bias_correction", layer->bias_correction)}});
    write_flags(kLayerFlags, *layer, json);
    if (!layer->folded_norm.empty()) json["folded_norm"] = layer->folded_norm;
    if (layer->training_offset.defined())
      json["training_offset"] = writer.tensor(layer->name + ".training_offset", layer->training_offset);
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
    read_flags(kSiteFlags, item.value(), site);
    if (item.value().contains("leader"))
      site.leader = &part_named(sites, item.value()["leader"].get<std::string>());
    site.clip.reset();
    if (item.value().contains("clip")) site.clip = item.value()["clip"].get<std::pair<double, double>>();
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
    const std::string folded_norm = json.value("folded_norm", "");
    if (folded_norm.empty() != layer.folded_norm.empty() && !model.drops_folded_norms()) {
      fail("'{}' has a batch norm folded into it in only one of this model and the saved one. Fold the same.",
           layer.name);
    }
    layer.folded_norm = folded_norm;
    read_flags(kLayerFlags, json, layer);
    layer.training_offset = reader.tensor(json.value("training_offset", Json()));
    layer.input_transform = reader.transform(json.at("input_transform"));
    layer.output_transform = reader.transform(json.at("output_transform"));
    layer.bias_offset = reader.tensor(json.at("bias_offset"));
    layer.bias_correction = reader.tensor(json.at("bias_correction"));
    if (has_codes) layer.mark_rounded();
  }
}

void restore_whole_state(Model& model, const State& state) {
  const auto saved = values_by_key(state.json.at("sites"));
  for (const Site* site : model.sites()) {
    if (!saved.contains(site->name)) fail("the saved model has no '{}', so this is another.", site->name);
  }
  restore_state(model, state);
}

Json preparation_to_json(const Preparation& preparation) {
  return {{"recipe", Json::parse(preparation.recipe.to_json())},
          {"notes", notes_to_json(preparation.notes)},
          {"converted", preparation.converted},
          {"stepped", preparation.stepped},
          {"training", preparation.training},
          {"data_digest", preparation.data_digest}};
}

Preparation preparation_from_json(const Json& json) {
  // The recipe is a record here, so a step of the user's need not be registered.
  return {.recipe = Recipe::from_json(json.at("recipe").dump()),
          .converted = json.value("converted", true),
          .stepped = json.value("stepped", true),
          .training = json.value("training", false),
          .data_digest = whole_number(json.value("data_digest", Json(0)), "data_digest"),
          .notes = notes_from_json(json.at("notes"))};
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
