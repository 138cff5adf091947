// The CPU kernels. Each works on the elements from `begin` to `end`, so that the caller can share out the
// work.
#pragma once

#include "kernels/jobs.h"

namespace wrapq::kernels::cpu {

void round(const Rounding& job, int64_t begin, int64_t end);

/// Whether all scales are finite and not zero.
bool scales_are_usable(const float* scale, int64_t count);
bool all_within(const int32_t* values, int64_t count, int32_t lowest, int32_t highest);

/// Min/max is `clear`, then any number of `widen` and `merge`, then `finish`.
void clear(Bounds bounds);
void widen(Bounds bounds, Source x, const Layout& layout, int64_t begin, int64_t end);
void merge(Bounds bounds, Bounds other);
void finish(Bounds bounds, Type type);

/// Adds to `counts`, [kBins].
void histogram(Source x, int64_t* counts, int64_t begin, int64_t end);
/// Adds one histogram to another, and leaves it at zero.
void move_counts(int64_t* from, int64_t* to);

/// How many outputs `sweep` takes at once.
inline constexpr int64_t kSweepLanes = 64;
/// `begin` and `end` count outputs.
void sweep(const Sweep& job, int64_t begin, int64_t end);

/// `begin` and `end` count codes, and `begin` starts a byte.
void pack(const uint8_t* codes, uint8_t* packed, int bits, int64_t begin, int64_t end);
void unpack(const uint8_t* packed, uint8_t* codes, int bits, bool is_signed, int64_t begin, int64_t end);

}  // namespace wrapq::kernels::cpu
