#pragma once

#include <vector>

#include "wrapq/core/model.h"

namespace wrapq {

/// With fewer samples than this, a whole one is too much to give up, and rows are held out instead.
inline constexpr int64_t kFewestToHoldOneOut = 4;

/// For each sample, whether steps are to be judged on it instead of fitting it.
std::vector<bool> choose_held_out(const std::vector<Batch>& samples);

/// Whether all of the batch's tensors, other than scalars, are empty.
bool is_empty_batch(const Batch& batch);

}  // namespace wrapq
