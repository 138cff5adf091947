#include "wrapq/core/checkpoint.h"

#include <set>

#include "core/digest.h"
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

TensorMap restore_checkpoint(const std::filesystem::path& folder, Model& model) {
  const Json json = parse_versioned(read_text(folder / kDescriptionFile, kLargestDescription), "checkpoint", kCheckpointVersion);
  const std::filesystem::path file = json.at("tensors").get<std::string>();
  if (file != file.filename()) fail("its tensors must be in the folder itself, not at '{}'.", file.string());
  const State state{json.at("state"), read_safetensors(folder / file).tensors};
  for (const Site* site : model.sites()) {
    if (!state.json.at("sites").contains(site->name)) fail("the saved model has no '{}', so this is another.", site->name);
  }
  restore_state(model, state);
  // The recipe is a record here, so a step of the user's need not be registered.
  Preparation preparation{.recipe = Recipe::from_json(json.at("recipe").dump()), .converted = true, .stepped = true,
                          .notes = notes_from_json(json.at("notes"))};
  for (Layer* layer : model.layers()) layer->target = &Target::named(preparation.recipe.target);
  model.set_preparation(std::make_shared<Preparation>(std::move(preparation)));

  TensorMap floats;
  for (const auto& [name, tensor] : state.tensors) {
    if (name.starts_with(kFloatPrefix)) floats[name.substr(kFloatPrefix.size())] = tensor;
  }
  return floats;
}

}  // namespace

void save(Model& model, const std::filesystem::path& folder, const TensorMap& floats) {
  const auto preparation = model.preparation();
  if (!preparation || !preparation->converted) fail("save: the model is not converted. Call convert first.");
  std::set<std::string> quantized;
  for (Layer* layer : model.layers()) {
    if (!layer->weight_site.rounds()) continue;
    layer->refresh_codes();
    quantized.insert(layer->name.empty() ? "weight" : layer->name + ".weight");
  }
  State state = capture_state(model.sites(), model.layers());
  for (const auto& [name, tensor] : floats) {
    if (!quantized.contains(name)) state.tensors[std::string(kFloatPrefix) + name] = tensor.detach();
  }

  // The tensors' file is named after them, so an earlier checkpoint stays whole until its description is replaced.
  Digest digest;
  for (const auto& [name, tensor] : state.tensors) {
    digest.add(name);
    digest.add(tensor);
  }
  const std::string file = fmt::format("wrapq-{:016x}.safetensors", static_cast<uint64_t>(digest.value()));
  AtomicFile description(folder / kDescriptionFile);
  write_safetensors(folder / file, {state.tensors, {}});
  description.stream() << Json{{"version", kCheckpointVersion},
                               {"wrapq", WRAPQ_VERSION},
                               {"tensors", file},
                               {"recipe", Json::parse(preparation->recipe.to_json())},
                               {"notes", notes_to_json(preparation->notes)},
                               {"state", state.json}}
                              .dump(1);
  description.commit();
  for (const auto& earlier : tensor_files(folder)) {
    if (earlier.filename() != file) std::filesystem::remove(earlier);
  }
}

TensorMap load(const std::filesystem::path& folder, Model& model) {
  if (model.preparation()) fail("load: the model is already prepared. Load into the float model.");
  const State before = capture_state(model.sites(), model.layers());
  try {
    return restore_checkpoint(folder, model);
  } catch (const std::exception& error) {
    restore_state(model, before);
    const std::string_view message = error.what();
    fail("load: '{}': {}", folder.string(), message.substr(0, message.find('\n')));
  }
}

}  // namespace wrapq
