#include "wrapq/serving/compressed_tensors.h"

#include <ATen/TensorOperators.h>

#include <map>
#include <set>

#include "core/json_object.h"
#include "core/names.h"
#include "core/served_specs.h"
#include "serving/stored_layer.h"
#include "wrapq/core/files.h"
#include "wrapq/core/interruption.h"
#include "wrapq/core/safetensors.h"

namespace wrapq {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfigName = "config.json";
constexpr const char* kTensorsName = "model.safetensors";
/// The key of config.json that says how the checkpoint was made, and the version of what it holds.
constexpr const char* kOwnKey = "wrapq";
constexpr int kServedVersion = 1;

void check_servable(DecoderModel& model) {
  const auto preparation = model.preparation();
  if (!preparation || !preparation->converted || preparation->training)
    fail("export_checkpoint: the model must be converted, and not in training.");
  if (!Target::named(preparation->recipe.target).keeps_architecture) {
    fail("export_checkpoint: the model was quantized for {}. Quantize it for the target compressed-tensors.",
         preparation->recipe.target);
  }
  std::map<const Site*, const Layer*> owners;
  for (const Layer* layer : model.layers()) {
    owners[&layer->input_site] = owners[&layer->weight_site] = layer;
    if (layer->input_site.rounds() && !layer->weight_site.rounds())
      fail("export_checkpoint: '{}' rounds its input and not its weight, which the format lacks.",
           layer->name);
    if (!layer->bias.defined() && layer->corrected_bias().defined())
      fail("export_checkpoint: a step gave '{}' a bias, which its model has no place for.", layer->name);
  }
  for (const Site* site : model.sites()) {
    if (site->rounds()) check_served_spec(*site, owners[site], site->quantizer->spec());
    if (!site->transform.empty() && site->role != Role::gain && site != &model.text().input)
      fail("export_checkpoint: a step added operations at '{}', which the format cannot express.",
           site->name);
  }
}

/// `change` of a table's rows, in parts, since all of a large one would not fit in float32.
Tensor changed_rows(const Tensor& table, const std::function<Tensor(const Tensor&)>& change) {
  constexpr int64_t kRowsInPart = 4096;
  Tensor result = table.new_empty(table.sizes(), table.options().device(at::kCPU));
  for (int64_t first = 0; first < table.size(0); first += kRowsInPart) {
    const auto part = [&](const Tensor& whole) { return whole.slice(0, first, first + kRowsInPart); };
    part(result).copy_(change(part(table).to(at::kFloat)));
  }
  return result;
}

/// The stream's rotation moves into the embedding and the head. Returns whether those two are still one.
bool store_ends(const QuantTextModelImpl& text, TensorMap& tensors) {
  const Transform& rotation = text.input.transform;
  Tensor& table = tensors["model.embed_tokens.weight"] = text.embed_tokens->weight();
  const Tensor& head = text.lm_head->weight();
  if (rotation.empty() && head.is_same(table)) return true;
  tensors["lm_head.weight"] = head;
  if (rotation.empty()) return false;
  // Only a norm without a gain commutes with the rotation.
  Tensor& gain = tensors.at("model.norm.weight");
  tensors["lm_head.weight"] =
      changed_rows(head, [&](const Tensor& rows) { return absorb_transform(rotation, rows * gain); });
  table = changed_rows(table, [&](const Tensor& rows) { return apply_transform(rotation, rows); });
  gain = gain.new_ones(gain.sizes());
  return false;
}

TensorMap decoder_tensors(DecoderModel& model) {
  TensorMap tensors;
  for (const Site* site : model.sites()) {
    if (site->constant != nullptr)
      tensors[parent_name(site->name) + ".weight"] =
          apply_transform(site->transform, site->constant->to(at::kFloat));
  }
  for (const Group& group : model.groups()) {
    for (Layer* layer : group.layers) {
      if (layer->weight_site.rounds()) layer->refresh_codes();
    }
    for (const Layer* layer : group.layers) {
      InterruptionScope::poll();
      const bool rounds = layer->weight_site.rounds();
      if (rounds) serving::store_rounded_layer(*layer, group, tensors);
      if (!rounds) tensors[layer->name + ".weight"] = layer->float_weight().to(layer->weight.scalar_type());
      if (layer->bias.defined())
        tensors[layer->name + ".bias"] = rounds ? layer->corrected_bias() : layer->float_bias();
    }
  }
  return tensors;
}

nlohmann::json quantization_config(DecoderModel& model) {
  std::map<nlohmann::json, std::vector<std::string>> layers_by_scheme;
  std::vector<std::string> ignored;
  for (const Layer* layer : model.layers()) {
    if (layer->kind != Layer::Kind::linear) continue;
    (layer->weight_site.rounds() ? layers_by_scheme[serving::scheme_of(*layer)] : ignored)
        .push_back(layer->name);
  }
  if (layers_by_scheme.empty()) fail("export_checkpoint: no layer of the model is rounded.");
  nlohmann::json groups;
  std::set<std::string> formats;
  for (const auto& [scheme, names] : layers_by_scheme) {
    const std::string key = fmt::format("group_{}", groups.size());
    nlohmann::json& group = groups[key] = scheme;
    // Beside a group for the class, a server may overlook one that names the parts of a merged layer.
    group["targets"] = layers_by_scheme.size() == 1 ? std::vector<std::string>{"Linear"} : names;
    formats.insert(scheme.at("format").get<std::string>());
  }
  return {{"quant_method", "compressed-tensors"},
          {"format", formats.size() == 1 ? *formats.begin() : "mixed-precision"},
          {"quantization_status", "compressed"},
          {"config_groups", groups},
          {"ignore", ignored}};
}

}  // namespace

void check_checkpoint_folder(const fs::path& folder) {
  constexpr uint64_t kLargestConfig = 16 << 20;
  std::error_code absent;
  const fs::path config = folder / kConfigName;
  const auto can_be_replaced = [&] {
    if (fs::exists(config, absent))
      return parse_json_object(read_text(config, kLargestConfig), config.string()).contains(kOwnKey);
    // A killed export can leave its tensors alone.
    if (fs::exists(folder / kTensorsName, absent))
      return read_safetensors(folder / kTensorsName).metadata.contains(kOwnKey);
    return !fs::exists(folder / "model.safetensors.index.json", absent);
  };
  if (can_be_replaced()) return;
  fail(
      "'{}' holds a model that wrapq did not write, which a checkpoint would replace. Choose another folder.",
      folder.string());
}

std::vector<fs::path> export_checkpoint(DecoderModel& model, const fs::path& folder,
                                        const std::string& config) {
  check_servable(model);
  check_checkpoint_folder(folder);
  const TextConfig& own = model.text().config();
  if (const TextConfig given = TextConfig::from_json(config);
      std::tie(given.hidden_size, given.layers, given.heads) !=
      std::tie(own.hidden_size, own.layers, own.heads))
    fail("export_checkpoint: the config is that of another model.");

  const at::NoGradGuard no_gradients;
  TensorMap tensors = decoder_tensors(model);
  nlohmann::json settings = parse_json_object(config, kConfigName);
  settings["tie_word_embeddings"] = store_ends(model.text(), tensors);
  settings["quantization_config"] = quantization_config(model);
  settings[kOwnKey] = {{"version", kServedVersion},
                       {"wrapq", WRAPQ_VERSION},
                       {"recipe", nlohmann::json::parse(model.preparation()->recipe.to_json())}};

  AtomicFile description(folder / kConfigName);
  description.stream() << settings.dump(2) << '\n';
  AtomicFile weights(folder / kTensorsName);
  write_safetensors(weights, {tensors, {{"format", "pt"}, {kOwnKey, WRAPQ_VERSION}}});
  description.commit_with(weights);
  return {folder / kTensorsName, folder / kConfigName};
}

}  // namespace wrapq
