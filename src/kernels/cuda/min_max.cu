#include "kernels/cuda/divisor.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/threads.cuh"
#include "kernels/statistics.h"

namespace wrapq::kernels::cuda {
namespace {

constexpr unsigned kWholeWarp = 0xFFFFFFFF;
constexpr int64_t kElementsInThread = 4 * kPackSize;
/// Longer runs are cut into pieces, unless there are runs enough to fill the GPU.
constexpr int64_t kPieceSize = 4096;

/// Bounds only widen, so even a stale reading of them, `seen`, tells when an atomic is needless.
__device__ void publish(Bounds bounds, int64_t slice, Extremes extremes, Extremes seen) {
  if (extremes.low < seen.low) atomicMin(bounds.low + slice, extremes.low);
  if (extremes.high > seen.high) atomicMax(bounds.high + slice, extremes.high);
}

__device__ Extremes extremes_at(Bounds bounds, int64_t slice) {
  return {bounds.low[slice], bounds.high[slice]};
}

__device__ void overwrite(Bounds bounds, int64_t slice, Extremes extremes) {
  bounds.low[slice] = extremes.low;
  bounds.high[slice] = extremes.high;
}

__device__ float least_or_nan(float a, float b) {
  float least;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(least) : "f"(a), "f"(b));
  return least;
}

/// Keys cost more than a load, so only a pack's two extremes get them, unless it holds a mask value or NaN.
__device__ void add_pack(Extremes& extremes, const Pack<float>& pack, float ceiling) {
  float low = pack.values[0];
  float high = low;
  WRAPQ_UNROLL
  for (int i = 1; i < kPackSize; ++i) {
    low = least_or_nan(low, pack.values[i]);
    high = fmaxf(high, pack.values[i]);
  }
  if (low > ceiling) return extremes.merge({key_of(low), key_of(high)});
  WRAPQ_UNROLL
  for (const float value : pack.values) extremes.add(value, ceiling);
}

/// A run is the neighbouring elements of one slice. A team of a warp's threads takes a piece of a run.
struct Runs {
  explicit Runs(const Layout& layout)
      : columns(layout.columns),
        length(at_most(layout.group, layout.columns)),
        count(layout.rows * layout.groups_per_row()),
        piece_size(count * kWarpSize >= kLoopingThreads ? length : at_most(length, kPieceSize)),
        team_bits(std::bit_width(static_cast<uint64_t>(
            at_most<int64_t>(divide_up(piece_size, kElementsInThread), kWarpSize) - 1))),
        are_slices(count == layout.slices() && piece_size == length),
        pieces(divide_up(length, piece_size)),
        in_row(layout.groups_per_row()),
        slices(layout.slices()) {}

  int64_t threads() const { return count * static_cast<int64_t>(pieces) << team_bits; }

  int64_t columns;
  int64_t length;
  int64_t count;
  int64_t piece_size;
  int team_bits;
  /// Whether a team sees all of its slice, and so needs no atomics.
  bool are_slices;
  Divisor pieces;
  Divisor in_row;
  Divisor slices;
};

template <class T>
__global__ void widen_runs(Bounds bounds, const T* x, float ceiling, Runs runs) {
  const int team_size = 1 << runs.team_bits;
  const int member = static_cast<int>(threadIdx.x) & (team_size - 1);
  const int64_t team = thread_number() >> runs.team_bits;
  const int64_t run = team / runs.pieces;
  Extremes extremes;
  if (run < runs.count) {
    const int64_t row = run / runs.in_row * runs.columns;
    const int64_t column = run % runs.in_row * runs.length;
    const int64_t first = column + team % runs.pieces * runs.piece_size;
    const int64_t end = at_most(at_most(first + runs.piece_size, column + runs.length), runs.columns);
    for_each_pack(x + row, first + member * kPackSize, end, team_size * kPackSize, kPackSize,
                  [&](const Pack<float>& pack, int) { add_pack(extremes, pack, ceiling); });
  }
  for (int distance = team_size / 2; distance > 0; distance /= 2) {
    extremes.merge({__shfl_xor_sync(kWholeWarp, extremes.low, distance),
                    __shfl_xor_sync(kWholeWarp, extremes.high, distance)});
  }
  if (member != 0 || run >= runs.count) return;
  if (runs.are_slices) return overwrite(bounds, run, extremes.finished(ceiling));
  const int64_t slice = run % runs.slices;
  publish(bounds, slice, extremes, extremes_at(bounds, slice));
}

/// For [rows, bounds.count] with a slice a column. A thread takes a pack of columns in every `bands`-th row.
template <class T>
__global__ void widen_columns(Bounds bounds, const T* x, float ceiling, int64_t size, int64_t bands) {
  const int64_t packs = divide_up(bounds.count, kPackSize);
  const int64_t band = thread_number() / packs;
  if (band >= bands) return;
  const int64_t column = thread_number() % packs * kPackSize;
  const int count = pack_count(column, bounds.count);
  Extremes extremes[kPackSize];
  for_each_pack(x, band * bounds.count + column, size, bands * bounds.count, count,
                [&](const Pack<float>& pack, int) {
                  WRAPQ_UNROLL
                  for (int i = 0; i < kPackSize; ++i) extremes[i].add(pack.values[i], ceiling);
                });
  // Read at once, since a read behind each atomic would wait for memory sixteen times.
  const Pack<int32_t> low = load_pack(bounds.low + column, count);
  const Pack<int32_t> high = load_pack(bounds.high + column, count);
  WRAPQ_UNROLL
  for (int i = 0; i < kPackSize; ++i) {
    if (i < count) publish(bounds, column + i, extremes[i], {low.values[i], high.values[i]});
  }
}

__global__ void clear_bounds(Bounds bounds) {
  if (thread_number() < bounds.count) overwrite(bounds, thread_number(), {});
}

__global__ void finish_bounds(Bounds bounds, float ceiling) {
  const int64_t slice = thread_number();
  if (slice < bounds.count) overwrite(bounds, slice, extremes_at(bounds, slice).finished(ceiling));
}

template <class T>
void find_bounds(Bounds bounds, const T* x, float ceiling, const Layout& layout, void* stream) {
  const int64_t size = layout.size();
  const Runs runs(bounds.count == 1 ? Layout{1, size, 1, size} : layout);
  if (!runs.are_slices) launch(clear_bounds, bounds.count, stream, bounds);
  if (runs.length > 1 || runs.are_slices) {
    launch(widen_runs<T>, runs.threads(), stream, bounds, x, ceiling, runs);
  } else {
    constexpr int64_t kFewestRows = 16;
    const int64_t packs = divide_up(bounds.count, kPackSize);
    const int64_t bands =
        at_most(divide_up(size / bounds.count, kFewestRows), divide_up(kLoopingThreads, packs));
    launch(widen_columns<T>, bands * packs, stream, bounds, x, ceiling, size, bands);
  }
  if (!runs.are_slices) launch(finish_bounds, bounds.count, stream, bounds, ceiling);
}

}  // namespace

void min_max(Bounds bounds, Source x, const Layout& layout, void* stream) {
  with_floats(x, [&](const auto* data) { find_bounds(bounds, data, mask_ceiling(x.type), layout, stream); });
}

}  // namespace wrapq::kernels::cuda
