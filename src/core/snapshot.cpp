#include "wrapq/core/snapshot.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "core/state.h"
#include "wrapq/core/error.h"

namespace wrapq {
namespace {

constexpr int kSnapshotVersion = 1;

}  // namespace

Snapshot snapshot(Model& model) {
  const auto preparation = model.preparation();
  if (!preparation) fail("snapshot: the model is not prepared.");
  const c10::InferenceMode ordinary_tensors(false);
  const c10::NoGradGuard no_gradients;
  for (Layer* layer : model.layers()) {
    if (layer->weight_site.rounds() && !preparation->training) layer->refresh_codes();
  }
  State state = capture_state(model.sites(), model.layers(), /*with_observations=*/true);
  Json json = preparation_to_json(*preparation);
  json["version"] = kSnapshotVersion;
  json["state"] = std::move(state.json);
  return {json.dump(), std::move(state.tensors)};
}

void restore(Model& model, const Snapshot& saved) {
  const c10::InferenceMode ordinary_tensors(false);
  const c10::NoGradGuard no_gradients;
  const State before = capture_state(model.sites(), model.layers(), /*with_observations=*/true);
  try {
    const Json json = parse_versioned(saved.description, "snapshot", kSnapshotVersion);
    const auto preparation = std::make_shared<Preparation>(preparation_from_json(json));
    const Target& target = Target::named(preparation->recipe.target);
    restore_whole_state(model, {json.at("state"), saved.tensors});
    for (Layer* layer : model.layers()) layer->target = &target;
    model.set_preparation(preparation);
  } catch (const std::exception& error) {
    restore_state(model, before);
    const std::string_view message = error.what();
    fail("restoring the quantizers: {}", message.substr(0, message.find('\n')));
  }
}

}  // namespace wrapq
