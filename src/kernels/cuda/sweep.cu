// A thread sweeps one output under one scale. It sums in the CPU's order, and so finds the same bits.
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/threads.cuh"

namespace wrapq::kernels::cuda {
namespace {

/// Columns that are summed together in registers, so that an earlier error is read once for all of them.
constexpr int kTileSize = 16;

/// Returns the cost. Column k's error is kept at `errors[k * stride]`. `values` may be null.
template <class Round>
__device__ float sweep_output(Round round, const Sweep& job, int64_t output, float scale, float* errors,
                              int64_t stride, float* values) {
  const float zero_point = job.zero_points[output];
  float cost = 0;
  for (int64_t first = 0; first < job.columns; first += kTileSize) {
    // A short tile repeats its last column, which keeps the loads free of branches.
    const auto column = [&](int i) { return at_most(first + i, job.columns - 1); };
    const auto share = [&](int i, int64_t from) {
      return __ldg(job.feedback + column(i) * job.columns + from);
    };
    float x[kTileSize];
    float wanted[kTileSize];
    WRAPQ_UNROLL
    for (int i = 0; i < kTileSize; ++i) {
      x[i] = job.start[column(i) * job.outputs + output];
      wanted[i] = job.wanted[column(i) * job.outputs + output];
    }
#pragma unroll 4
    for (int64_t j = 0; j < first; ++j) {
      const float error = errors[j * stride];
      WRAPQ_UNROLL
      for (int i = 0; i < kTileSize; ++i) x[i] += share(i, j) * error;
    }
    WRAPQ_UNROLL
    for (int i = 0; i < kTileSize; ++i) {
      const int64_t k = first + i;
      if (k >= job.columns) break;
      const float value = round(x[i], scale, zero_point);
      const float error = wanted[i] - value;
      cost += __ldg(job.costs + k) * (x[i] - value) * (x[i] - value);
      errors[k * stride] = error;
      if (values != nullptr) values[k * job.outputs + output] = value;
      WRAPQ_UNROLL
      for (int later = i + 1; later < kTileSize; ++later) x[later] += share(later, k) * error;
    }
  }
  return cost;
}

template <class Round>
__global__ void try_scales(Round round, Sweep job, float* totals, float* errors) {
  const int64_t trial = thread_number();
  const int64_t trials = job.candidates * job.outputs;
  if (trial >= trials) return;
  totals[trial] =
      sweep_output(round, job, trial % job.outputs, job.scales[trial], errors + trial, trials, nullptr);
}

template <class Round>
__global__ void sweep_cheapest(Round round, Sweep job, const float* totals, float* errors) {
  const int64_t output = thread_number();
  if (output >= job.outputs) return;
  int64_t best = output;
  float least = INFINITY;
  for (int64_t trial = output; job.candidates > 1 && trial < job.candidates * job.outputs;
       trial += job.outputs) {
    if (!(totals[trial] < least)) continue;
    least = totals[trial];
    best = trial;
  }
  job.chosen[output] = job.scales[best];
  sweep_output(round, job, output, job.scales[best], errors + output, job.outputs, job.values);
}

}  // namespace

void sweep(const Sweep& job, float* room, void* stream) {
  const int64_t trials = job.candidates * job.outputs;
  with_grid(job.format, [&]<class Grid>(Grid grid) {
    using Round = Arithmetic<Operation::fake_quantize, Grid>;
    if (job.candidates > 1) launch(try_scales<Round>, trials, stream, Round{grid}, job, room, room + trials);
    launch(sweep_cheapest<Round>, job.outputs, stream, Round{grid}, job, room, room + trials);
  });
}

}  // namespace wrapq::kernels::cuda
