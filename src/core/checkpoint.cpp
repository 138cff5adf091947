#include "wrapq/core/checkpoint.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <map>
#include <set>

#include "core/digest.h"
#include "core/names.h"
#include "core/state.h"
#include "wrapq/core/error.h"
#include "wrapq/core/files.h"
#include "wrapq/core/safetensors.h"

namespace wrapq {
namespace {

constexpr int kCheckpointVersion = 1;
constexpr uint64_t kLargestDescription = 256 << 20;
constexpr std::string_view kFloatPrefix = "float.";
const std::filesystem::path kDescriptionFile = "wrapq.json";

/// The file that an earlier checkpoint in the folder keeps its tensors in, if any.
std::vector<std::filesystem::path> tensor_files(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    const bool is_ours = name.starts_with("wrapq-") && name.ends_with(".safetensors") && name.size() == 34;
    if (is_ours) files.push_back(entry.path());
  }
  return files;
}

std::string weight_name(const Layer& layer) { return layer.name.empty() ? "weight" : layer.name + ".weight"; }

/// The names of the tensors that no output depends on, since codes stand for them.
std::set<std::string> replaced_by_codes(Model& model, const TensorMap& floats) {
  std::set<std::string> names;
  // Several layers may each have a part of one parameter.
  std::map<const void*, int64_t> covered;
  for (const Layer* layer : model.layers()) {
    if (!layer->weight_site.rounds() || layer->is_read_directly) continue;
    names.insert(weight_name(*layer));
    if (layer->weight.is_view() && !floats.contains(weight_name(*layer)))
      covered[layer->weight._base().unsafeGetTensorImpl()] += layer->weight.numel();
  }
  for (const auto& [name, tensor] : floats) {
    const auto found = covered.find(tensor.unsafeGetTensorImpl());
    if (found != covered.end() && found->second == tensor.numel()) names.insert(name);
  }
  return names;
}

/// Adds `floats` to `tensors`, a tied one once. Returns where each name's values are.
Json store_floats(const TensorMap& floats, TensorMap& tensors) {
  Json places = Json::object();
  std::map<const void*, std::string> stored;
  for (const auto& [name, tensor] : floats) {
    const auto [entry, is_new] =
        stored.try_emplace(tensor.unsafeGetTensorImpl(), std::string(kFloatPrefix) + name);
    if (is_new) tensors[entry->second] = tensor.detach();
    places[name] = entry->second;
  }
  return places;
}

struct Assignment {
  Tensor own;
  Tensor values;
};

/// The model's tensors with their saved values, once all are known to fit.
std::vector<Assignment> match_floats(Model& model, const TensorMap& floats, const Json& json,
                                     const TensorMap& tensors) {
  // A decoder may be saved with what surrounds it, such as a vision tower, and loaded alone, or the other way
  // round. It also takes tensors of any type, so it computes as the saved one did.
  const bool is_decoder = model.residual_stream().has_value();
  std::set<std::string> modules;
  for (const Site* site : model.sites()) modules.insert(parent_name(site->name));
  const auto is_needed = [&](const std::string& name) {
    return !is_decoder || modules.contains(parent_name(name));
  };

  const Json& places = json.at("floats");
  const auto quantized = json.at("quantized").get<std::set<std::string>>();
  for (const auto& entry : floats) {
    if (places.contains(entry.first) || quantized.contains(entry.first) || !is_needed(entry.first)) continue;
    fail("the saved model has no '{}', so this is another.", entry.first);
  }
  std::map<const void*, Assignment> matches;
  for (const auto& item : places.items()) {
    const std::string& name = item.key();
    if (!floats.contains(name) && !is_needed(name)) continue;
    const auto saved = tensors.find(item.value().get<std::string>());
    if (saved == tensors.end()) fail("the tensor {} is missing.", item.value().dump());
    if (!floats.contains(name) || floats.at(name).sizes() != saved->second.sizes()) {
      fail("the model has no '{}' of the saved shape, so it is not the one that was saved.", name);
    }
    const Tensor& own = floats.at(name);
    const at::ScalarType stored = saved->second.scalar_type();
    const at::ScalarType type = is_decoder ? stored : own.scalar_type();
    if (own.is_floating_point() != saved->second.is_floating_point() ||
        c10::promoteTypes(stored, type) != type) {
      fail("'{}' was saved as {}, and is {} here. Give the model the saved type.", name,
           c10::toString(stored), c10::toString(own.scalar_type()));
    }
    const Tensor values = saved->second.to(own.device(), type);
    const auto [entry, is_new] = matches.try_emplace(own.unsafeGetTensorImpl(), Assignment{own, values});
    if (!is_new && !entry->second.values.equal(values))
      fail("'{}' is tied to another tensor here, and was not in the saved model.", name);
  }
  std::vector<Assignment> result;
  for (const auto& entry : matches) {
    // What is right already is left alone, since it may be mapped from a file.
    const auto& [own, values] = entry.second;
    if (own.scalar_type() != values.scalar_type() || !own.equal(values))
      result.push_back({own, values.clone()});
  }
  return result;
}

void restore_checkpoint(const std::filesystem::path& folder, Model& model, const TensorMap& floats) {
  const Json json = parse_versioned(read_text(folder / kDescriptionFile, kLargestDescription), "checkpoint",
                                    kCheckpointVersion);
  const std::filesystem::path file = json.at("tensors").get<std::string>();
  if (file != file.filename()) fail("its tensors must be in the folder itself, not at '{}'.", file.string());
  const State state{json.at("state"), read_safetensors(folder / file).tensors};
  restore_whole_state(model, state);
  if (json.at("settings") != model.describe())
    fail("the saved model has other settings than this one, such as its heads or its RoPE.");
  const std::vector<Assignment> assignments = match_floats(model, floats, json, state.tensors);
  Preparation preparation = preparation_from_json(json);
  const Target& target = Target::named(preparation.recipe.target);

  for (const auto& [own, values] : assignments) own.set_data(values);
  for (Layer* layer : model.layers()) {
    layer->target = &target;
    // A rounded weight may be tied to a float one.
    const auto is_weight = [&](const Assignment& assigned) { return assigned.own.is_same(layer->weight); };
    if (layer->weight_site.quantizer && std::ranges::any_of(assignments, is_weight)) layer->mark_rounded();
  }
  model.set_preparation(std::make_shared<Preparation>(std::move(preparation)));
}

}  // namespace

void save(Model& model, const std::filesystem::path& folder, const TensorMap& floats) {
  const auto preparation = model.preparation();
  if (!preparation || !preparation->converted) fail("save: the model is not converted. Call convert first.");
  if (preparation->training) fail("save: the model is in training. Call end_training first.");
  for (Layer* layer : model.layers()) {
    if (layer->weight_site.rounds()) layer->refresh_codes();
  }
  const std::set<std::string> quantized = replaced_by_codes(model, floats);
  State state = capture_state(model.sites(), model.layers());
  TensorMap unquantized = floats;
  for (const std::string& name : quantized) unquantized.erase(name);
  const Json places = store_floats(unquantized, state.tensors);

  // The tensors' file is named after them, so an earlier checkpoint stays whole until its description is
  // replaced.
  Digest digest;
  for (const auto& [name, tensor] : state.tensors) {
    digest.add(name);
    digest.add(tensor);
  }
  const std::string file = fmt::format("wrapq-{:016x}.safetensors", static_cast<uint64_t>(digest.value()));
  AtomicFile description(folder / kDescriptionFile);
  write_safetensors(folder / file, {state.tensors, {}});
  Json json{{"version", kCheckpointVersion}, {"wrapq", WRAPQ_VERSION}, {"tensors", file}};
  json.update(preparation_to_json(*preparation));
  json.update(
      {{"settings", model.describe()}, {"quantized", quantized}, {"floats", places}, {"state", state.json}});
  description.stream() << json.dump(1);
  description.commit();
  for (const auto& earlier : tensor_files(folder)) {
    if (earlier.filename() != file) std::filesystem::remove(earlier);
  }
}

void load(const std::filesystem::path& folder, Model& model, const TensorMap& floats) {
  if (model.preparation()) fail("load: the model is already prepared. Load into the float model.");
  const State before = capture_state(model.sites(), model.layers());
  try {
    const c10::NoGradGuard no_gradients;
    restore_checkpoint(folder, model, floats);
  } catch (const std::exception& error) {
    restore_state(model, before);
    const std::string_view message = error.what();
    fail("load: '{}': {}", folder.string(), message.substr(0, message.find('\n')));
  }
}

}  // namespace wrapq
