#pragma once

#include "wrapq/core/spec.h"

namespace wrapq {

/// For a matrix under a spec with `searched` scales.
Scaling searched_scaling(const Tensor& matrix, const Spec& spec, bool may_be_negative);

}  // namespace wrapq
