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

/// `with_observations` adds what the quantizers that have no scales yet have seen.
State capture_state(const std::vector<Site*>& sites, const std::vector<Layer*>& layers,
                    bool with_observations = false);
/// Gives the sites and layers that `state` names what it holds. Throws if it does not fit the model.
void restore_state(Model& model, const State& state);
/// The same for a state of another model, which must name all that this one has.
void restore_whole_state(Model& model, const State& state);

/// All but the samples.
Json preparation_to_json(const Preparation& preparation);
Preparation preparation_from_json(const Json& json);

Json notes_to_json(const std::vector<StepNote>& notes);
std::vector<StepNote> notes_from_json(const Json& json);

}  // namespace wrapq
