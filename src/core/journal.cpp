#include "core/journal.h"

#include "core/state.h"
#include "wrapq/core/error.h"
#include "wrapq/core/safetensors.h"

namespace wrapq {

Journal::Journal(std::optional<std::filesystem::path> folder, int64_t key, bool writes)
    : folder_(std::move(folder)), key_(key), writes_(writes) {}

std::filesystem::path Journal::file(int64_t stage) const {
  return folder_.value_or("") / fmt::format("{:016x}-{:05}.safetensors", static_cast<uint64_t>(key_), stage);
}

int64_t Journal::finished() const {
  int64_t count = 0;
  while (folder_ && std::filesystem::exists(file(count))) ++count;
  return count;
}

void Journal::record(int64_t stage, Model& model, const std::vector<Site*>& sites,
                     const std::vector<Layer*>& layers, size_t first_note) const {
  if (!folder_ || !writes_) return;
  const State state = capture_state(sites, layers);
  const auto& notes = model.preparation()->notes;
  const Json added = notes_to_json({notes.begin() + static_cast<std::ptrdiff_t>(first_note), notes.end()});
  write_safetensors(file(stage), {state.tensors, {{"state", state.json.dump()}, {"notes", added.dump()}}});
}

void Journal::replay(int64_t stage, Model& model) const {
  try {
    Safetensors contents = read_safetensors(file(stage));
    // Copies, since the folder is deleted once the work is done.
    for (auto& entry : contents.tensors) entry.second = entry.second.clone();
    restore_state(model, {Json::parse(contents.metadata.at("state")), contents.tensors});
    for (StepNote& note : notes_from_json(Json::parse(contents.metadata.at("notes")))) {
      model.preparation()->add_note(std::move(note));
    }
  } catch (const std::exception& error) {
    fail("calibrate: cannot resume from '{}': {} Delete that file.", file(stage).string(), error.what());
  }
}

}  // namespace wrapq
