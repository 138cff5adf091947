#pragma once

#include <string>

#include "wrapq/core/recipe.h"

namespace wrapq {

/// `recipe` for another target. The formats that its preset chose for the old one become those for the new.
WRAPQ_API Recipe with_target(Recipe recipe, const std::string& target);

}  // namespace wrapq
