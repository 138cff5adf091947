// The CUDA kernels. Each is queued on `stream`, a cudaStream_t of the current device, and does not wait.
// All pointers are the device's. A launch that fails throws std::runtime_error.
#pragma once

#include "kernels/jobs.h"

namespace wrapq::kernels::cuda {

void round(const Rounding& job, void* stream);

/// Overwrites `bounds` with float32 patterns.
void min_max(Bounds bounds, Source x, const Layout& layout, void* stream);

/// Adds to `counts`, [kBins]. If `bounds` has a slice, the same pass fills it as `min_max` would.
void histogram(Source x, int64_t size, int64_t* counts, Bounds bounds, void* stream);

/// How many floats `sweep` needs to work in.
inline int64_t sweep_room(const Sweep& job) { return (job.columns + 1) * job.candidates * job.outputs; }
void sweep(const Sweep& job, float* room, void* stream);

void rescale(const Rescaling& job, void* stream);

/// `size` counts codes.
void pack(const uint8_t* codes, uint8_t* packed, int bits, int64_t size, void* stream);
void unpack(const uint8_t* packed, uint8_t* codes, int bits, bool is_signed, int64_t size, void* stream);

}  // namespace wrapq::kernels::cuda
