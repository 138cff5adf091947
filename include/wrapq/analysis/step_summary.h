#pragma once

#include <string>
#include <vector>

#include "wrapq/core/model.h"

namespace wrapq {

/// A line for each step with the places where it was applied and declined, naming the promoted inputs and the
/// layers that were rounded plainly.
WRAPQ_API std::string summarize_steps(const std::vector<StepNote>& notes);

}  // namespace wrapq
