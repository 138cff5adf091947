#pragma once

#include "wrapq/core/ops.h"

namespace wrapq {

/// Seeded signs, float32 [size].
Tensor random_signs(int64_t size);

/// An orthogonal matrix whose entries are all about as large, so that it spreads an outlier over every
/// channel: Hadamard's for a power of two, else Hartley's.
Tensor flat_matrix(int64_t size);

/// The same with rows of random sign, so that what all channels have in common is spread as well.
Tensor scrambling_matrix(int64_t size);

}  // namespace wrapq
