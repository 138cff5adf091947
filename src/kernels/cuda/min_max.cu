#include "kernels/cuda/divisor.cuh"
#include "kernels/cuda/extremes.cuh"
#include "kernels/cuda/kernels.h"

namespace wrapq::kernels::cuda {
namespace {

constexpr int64_t kElementsInThread = 4 * kPackSize;
/// Longer runs are cut into pieces, unless there are runs enough to fill the GPU.
constexpr int64_t kPieceSize = 4096;

__device__ Extremes extremes_at(Bounds bounds, int64_t slice) {
  return {bounds.low[slice], bounds.high[slice]};
}

__device__ void overwrite(Bounds bounds, int64_t slice, Extremes extremes) {
  bounds.low[slice] = extremes.low;
  bounds.high[slice] = extremes.high;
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
                  [&](const Pack<float>& pack, int) { add_pack(extremes, pack, Span(pack), ceiling); });
  }
  merge_in_team(extremes, team_size);
  if (member != 0 || run >= runs.count) return;
  if (runs.are_slices) return overwrite(bounds, run, extremes.finished(ceiling));
  publish(bounds, run % runs.slices, extremes);
}

/// For [rows, bounds.count] with a slice a column. A block takes `width` packs of columns, at most a warp's,
/// and its threads share out the rows of a band. Its bounds meet in shared memory, which spares atomics.
struct Tiles {
  Tiles(int64_t rows, int64_t columns)
      : width(static_cast<int>(at_most<int64_t>(divide_up(columns, kPackSize), kWarpSize))),
        height(kBlockSize / width),
        across(divide_up(columns, width * kPackSize)),
        bands(at_most(divide_up(rows, kFewestRows * height),
                      divide_up(kLoopingThreads / kBlockSize, across))) {}

  static constexpr int64_t kFewestRows = 8;
  int width;
  int height;
  int64_t across;
  int64_t bands;
};

template <class T>
__global__ void widen_columns(Bounds bounds, const T* x, float ceiling, int64_t size, Tiles tiles) {
  static_assert(kWarpSize * kPackSize == kBlockSize, "a thread publishes a column");
  // Padded, so that a warp reaches different banks both by pack and by column.
  __shared__ int32_t low[kPackSize][kWarpSize + 4];
  __shared__ int32_t high[kPackSize][kWarpSize + 4];
  const int own = static_cast<int>(threadIdx.x);
  int32_t& own_low = low[own % kPackSize][own / kPackSize];
  int32_t& own_high = high[own % kPackSize][own / kPackSize];
  Extremes extremes[kPackSize];
  own_low = extremes[0].low;
  own_high = extremes[0].high;
  __syncthreads();

  const int64_t first_column = blockIdx.x % tiles.across * tiles.width * kPackSize;
  const int64_t row = blockIdx.x / tiles.across * tiles.height + own / tiles.width;
  const int place = own % tiles.width;
  const int64_t column = first_column + place * kPackSize;
  const int count = pack_count(column, bounds.count);
  if (count > 0 && own / tiles.width < tiles.height) {
    for_each_pack(x, row * bounds.count + column, size, tiles.bands * tiles.height * bounds.count, count,
                  [&](const Pack<float>& pack, int) {
                    WRAPQ_UNROLL
                    for (int i = 0; i < kPackSize; ++i) extremes[i].add(pack.values[i], ceiling);
                  });
    WRAPQ_UNROLL
    for (int i = 0; i < kPackSize; ++i) {
      atomicMin(&low[i][place], extremes[i].low);
      atomicMax(&high[i][place], extremes[i].high);
    }
  }
  __syncthreads();
  if (own < tiles.width * kPackSize && first_column + own < bounds.count)
    publish(bounds, first_column + own, {own_low, own_high});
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
  if (!runs.are_slices) clear(bounds, stream);
  if (runs.length > 1 || runs.are_slices) {
    launch(widen_runs<T>, runs.threads(), stream, bounds, x, ceiling, runs);
  } else {
    const Tiles tiles(size / bounds.count, bounds.count);
    launch(widen_columns<T>, tiles.bands * tiles.across * kBlockSize, stream, bounds, x, ceiling, size,
           tiles);
  }
  if (!runs.are_slices) finish(bounds, ceiling, stream);
}

}  // namespace

void clear(Bounds bounds, void* stream) { launch(clear_bounds, bounds.count, stream, bounds); }

void finish(Bounds bounds, float ceiling, void* stream) {
  launch(finish_bounds, bounds.count, stream, bounds, ceiling);
}

void min_max(Bounds bounds, Source x, const Layout& layout, void* stream) {
  with_floats(x, [&](const auto* data) { find_bounds(bounds, data, mask_ceiling(x.type), layout, stream); });
}

}  // namespace wrapq::kernels::cuda
