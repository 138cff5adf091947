// What a compressed-tensors checkpoint can express.
#pragma once

#include "wrapq/core/model.h"

namespace wrapq {

/// Throws unless the model is a decoder with a head, under transformers' names.
void check_served_model(Model& model);

/// Throws unless `spec` can be stored for `site`, which belongs to `layer` if that is not null.
void check_served_spec(const Site& site, const Layer* layer, const Spec& spec);

}  // namespace wrapq
