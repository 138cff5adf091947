#pragma once

#include "wrapq/core/step.h"

namespace wrapq {

/// Gives a language model's head codes of its own where those that it shares with the embedding would harm
/// the logits. Steps can then work on it, and the table is stored twice.
void untie_harmed_heads(ModelFit& fit);

}  // namespace wrapq
