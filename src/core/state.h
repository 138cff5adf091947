#pragma once

#include <vector>

#include "core/json.h"
#include "wrapq/core/model.h"

namespace wrapq {

/// What quantization has added to some sites and layers: quantizers, scales, codes and transforms.
struct State {
  Json json;
  TensorMap tensors;
};

State capture_state(const std::vector<Site*>& sites, const std::vector<Layer*>& layers);
/// Gives the sites and layers that `state` names what it holds. Throws if it does not fit the model.
void restore_state(Model& model, const State& state);

Json notes_to_json(const std::vector<StepNote>& notes);
std::vector<StepNote> notes_from_json(const Json& json);

}  // namespace wrapq
