// One rounded Linear as compressed-tensors stores it.
#pragma once

#include <nlohmann/json.hpp>

#include "wrapq/core/stream.h"

namespace wrapq::serving {

/// Its entry in `config_groups`, without the targets.
nlohmann::json scheme_of(const Layer& layer);

/// Adds its codes and scales. `group` has the layers that a server merges it with.
void store_rounded_layer(const Layer& layer, const Group& group, TensorMap& tensors);

}  // namespace wrapq::serving
