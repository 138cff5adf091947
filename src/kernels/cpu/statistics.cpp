#include "kernels/statistics.h"

#include <algorithm>
#include <utility>

#include "kernels/cpu/isa.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tile.h"

namespace wrapq::kernels::cpu {
namespace {

/// Calls `change(extremes, i)` on each of `count` slices.
template <class Change>
void change_each(int32_t* __restrict low, int32_t* __restrict high, int64_t count, Change change) {
  for (int64_t i = 0; i < count; ++i) {
    Extremes extremes{low[i], high[i]};
    change(extremes, i);
    low[i] = extremes.low;
    high[i] = extremes.high;
  }
}

/// The same as adding each element, in three operations on each: a float's pattern, read as an unsigned
/// number, grows with its magnitude, and is greater for a negative one than for any positive one.
Extremes extremes_of(const float* x, int64_t count, float ceiling) {
  uint32_t least = UINT32_MAX;
  uint32_t greatest = 0;
  int32_t greatest_signed = INT32_MIN;
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; ++i) {
    least = at_most(least, bits_of(x[i]));
    greatest = at_least(greatest, bits_of(x[i]));
    greatest_signed = at_least(greatest_signed, static_cast<int32_t>(bits_of(x[i])));
  }
  const float low = float_of(greatest >= kSignBit ? greatest : least);
  const float high = float_of(greatest_signed >= 0 ? greatest_signed : least);
  if (low > ceiling) return {key_of(low), key_of(high)};
  Extremes unmasked;
  for (int64_t i = 0; i < count; ++i) unmasked.add(x[i], ceiling);
  return unmasked;
}

void widen_by_tiles(Bounds bounds, Source source, const Layout& layout, int64_t begin, int64_t end) {
  const float ceiling = mask_ceiling(source.type);
  Tile tile;
  Runs runs(layout, begin);
  for (int64_t start = begin; start < end; start += kTileSize) {
    const int64_t count = at_most(end - start, kTileSize);
    const float* x = tile.load(source, start, count);
    runs.take(
        count,
        [&](int64_t offset, int64_t length, int64_t slice) {
          Extremes extremes{bounds.low[slice], bounds.high[slice]};
          extremes.merge(extremes_of(x + offset, length, ceiling));
          bounds.low[slice] = extremes.low;
          bounds.high[slice] = extremes.high;
        },
        [&](int64_t offset, int64_t length, int64_t slice) {
          change_each(bounds.low + slice, bounds.high + slice, length,
                      [&](Extremes& extremes, int64_t i) { extremes.add(x[offset + i], ceiling); });
        });
  }
}

// Increments of one counter wait for each other, and after a ReLU half of all values are zero. So zeros are
// counted in a vector register, and their increments go to distinct bins from which they are taken back.
void count_tile(const float* __restrict x, const float* next, int32_t count, int64_t* __restrict counts) {
  alignas(64) std::array<int32_t, kTileSize> bins;
  int32_t zeros = 0;
  for (int32_t i = 0; i < count; ++i) {
    const int32_t bin = bin_of(x[i]);
    bins[i] = bin == 0 ? i : bin;
    zeros += bin == 0 ? 1 : 0;
  }
  if (zeros > 0) {
    for (int32_t i = 0; i < count; ++i) counts[i] -= bin_of(x[i]) == 0 ? 1 : 0;
    counts[0] += zeros;
  }
  // Memory would idle during the increments, so the next tile is fetched meanwhile.
  constexpr int32_t kLine = 16;
  int32_t first = 0;
  for (; first + kLine <= count; first += kLine) {
    __builtin_prefetch(next + first);
#pragma GCC unroll 16
    for (int32_t i = first; i < first + kLine; ++i) ++counts[bins[i]];
  }
  for (; first < count; ++first) ++counts[bins[first]];
}

}  // namespace

void clear(Bounds bounds) {
  std::fill_n(bounds.low, bounds.count, Extremes{}.low);
  std::fill_n(bounds.high, bounds.count, Extremes{}.high);
}

void widen(Bounds bounds, Source x, const Layout& layout, int64_t begin, int64_t end) {
  vectorized([=] { widen_by_tiles(bounds, x, layout, begin, end); });
}

void merge(Bounds bounds, Bounds other) {
  vectorized([=] {
    change_each(bounds.low, bounds.high, bounds.count,
                [=](Extremes& extremes, int64_t i) { extremes.merge({other.low[i], other.high[i]}); });
  });
}

void finish(Bounds bounds, Type type) {
  vectorized([=, ceiling = mask_ceiling(type)] {
    change_each(bounds.low, bounds.high, bounds.count,
                [=](Extremes& extremes, int64_t /*slice*/) { extremes = extremes.finished(ceiling); });
  });
}

void histogram(Source x, int64_t* counts, int64_t begin, int64_t end) {
  vectorized([=] {
    Tile tile;
    for (int64_t start = begin; start < end; start += kTileSize) {
      const int64_t count = at_most(end - start, kTileSize);
      const float* values = tile.load(x, start, count);
      const bool has_next = x.type == Type::float32 && start + 2 * kTileSize <= end;
      count_tile(values, has_next ? values + kTileSize : values, static_cast<int32_t>(count), counts);
    }
  });
}

void move_counts(int64_t* from, int64_t* to) {
  vectorized([=] {
    // Real data fills few blocks, and the others need no write.
    constexpr int kBlock = 256;
    for (int first = 0; first < kBins; first += kBlock) {
      int64_t any = 0;
      for (int i = 0; i < kBlock; ++i) any |= from[first + i];
      for (int i = 0; any != 0 && i < kBlock; ++i) to[first + i] += std::exchange(from[first + i], 0);
    }
  });
}

}  // namespace wrapq::kernels::cpu
