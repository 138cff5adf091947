#include "kernels/cpu/isa.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tile.h"

namespace wrapq::kernels::cpu {
namespace {

constexpr std::array<int32_t, kTileSize> kNoZeroPoints{};

template <class Apply>
void round_shared(Apply apply, const float* __restrict x, float* __restrict y, int64_t count, float scale,
                  float zero_point) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) y[i] = apply(x[i], scale, zero_point);
}

template <class Apply>
void round_separate(Apply apply, const float* __restrict x, float* __restrict y, int64_t count,
                    const float* scale, const int32_t* zero_point) {
  for (int64_t i = 0; i < count; ++i) y[i] = apply(x[i], scale[i], static_cast<float>(zero_point[i]));
}

template <class Apply>
void round_tiles(Apply apply, const Rounding job, int64_t begin, int64_t end) {
  Tile input;
  Tile output;
  Runs runs(job.layout, begin);
  for (int64_t start = begin; start < end; start += kTileSize) {
    const int64_t count = at_most(end - start, kTileSize);
    const float* x = input.load(job.input, start, count);
    float* y = output.room_for(job.output, start);
    runs.take(
        count,
        [&](int64_t offset, int64_t length, int64_t slice) {
          const int32_t zero_point = job.zero_point ? job.zero_point[slice] : 0;
          round_shared(apply, x + offset, y + offset, length, job.scale[slice],
                       static_cast<float>(zero_point));
        },
        [&](int64_t offset, int64_t length, int64_t slice) {
          const int32_t* zero_point = job.zero_point ? job.zero_point + slice : kNoZeroPoints.data();
          round_separate(apply, x + offset, y + offset, length, job.scale + slice, zero_point);
        });
    output.store(job.output, start, count);
  }
}

}  // namespace

void round(const Rounding& job, int64_t begin, int64_t end) {
  with_arithmetic(job.operation, job.format,
                  [&](auto apply) { vectorized([=] { round_tiles(apply, job, begin, end); }); });
}

bool scales_are_usable(const float* scale, int64_t count) {
  return vectorized([=] {
    int unusable = 0;
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t magnitude = bits_of(scale[i]) & ~kSignBit;
      unusable |= static_cast<int>(magnitude == 0) | static_cast<int>(magnitude >= kInfinityBits);
    }
    return unusable == 0;
  });
}

bool all_within(const int32_t* values, int64_t count, int32_t lowest, int32_t highest) {
  return vectorized([=] {
    int outside = 0;
    for (int64_t i = 0; i < count; ++i) {
      outside |= static_cast<int>(values[i] < lowest) | static_cast<int>(values[i] > highest);
    }
    return outside == 0;
  });
}

}  // namespace wrapq::kernels::cpu
