#pragma once

#include <string_view>
#include <vector>

#include "wrapq/core/error.h"
#include "wrapq/core/model.h"

namespace wrapq {

/// The step's name in the note on a group that no sample reached.
inline constexpr const char* kUnreachedNote = "all";

inline Preparation& open_preparation(Model& model, std::string_view verb) {
  const auto preparation = model.preparation();
  if (!preparation) fail("{}: the model is not prepared. Call prepare first.", verb);
  if (preparation->converted)
    fail("{}: the model is already converted. Prepare the float model again.", verb);
  return *preparation;
}

inline bool has_steps_to_run(Model& model) {
  const auto preparation = model.preparation();
  return preparation && !preparation->recipe.steps.empty() && !preparation->stepped;
}

inline std::vector<Site*> observing_sites(Model& model) {
  std::vector<Site*> sites = model.sites();
  std::erase_if(sites, [](const Site* site) { return site->is_constant() || !site->observes(); });
  return sites;
}

}  // namespace wrapq
