#include <cfloat>
#include <random>

#include "backends.h"
#include "reference.h"

namespace wrapq::kernels {
namespace {

struct Found {
  std::vector<float> low;
  std::vector<float> high;
};

std::vector<float> normal_values(int64_t count) {
  std::mt19937 random(count);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

class StatisticsKernel : public OnEachBackend {
 protected:
  template <class T>
  Found extremes(std::vector<T> x, Type type, const Layout& layout) {
    const int64_t slices = layout.slices();
    std::vector<int32_t> patterns(2 * slices);
    int32_t* placed = place(patterns);
    const Bounds bounds{placed, placed + slices, slices};
    const Source source{place(x), type};
    const auto widen_apart = [&](int64_t begin, int64_t end) {
      std::vector<int32_t> keys(2 * slices);
      const Bounds own{keys.data(), keys.data() + slices, slices};
      cpu::clear(own);
      cpu::widen(own, source, layout, begin, end);
      cpu::merge(bounds, own);
    };
    if (!on_gpu()) cpu::clear(bounds);
    run(layout.size(), widen_apart, [&](auto stream) { cuda::min_max(bounds, source, layout, stream); });
    if (!on_gpu()) cpu::finish(bounds, type);
    Found found;
    for (int64_t slice = 0; slice < slices; ++slice) {
      found.low.push_back(std::bit_cast<float>(patterns[slice]));
      found.high.push_back(std::bit_cast<float>(patterns[slices + slice]));
    }
    return found;
  }

  void check_extremes(const std::vector<float>& x, const Layout& layout) {
    Found expected{std::vector<float>(layout.slices(), INFINITY),
                   std::vector<float>(layout.slices(), -INFINITY)};
    for (int64_t i = 0; i < layout.size(); ++i) {
      float& low = expected.low[slice_at(layout, i)];
      float& high = expected.high[slice_at(layout, i)];
      if (x[i] <= -FLT_MAX / 2) continue;
      if (std::isnan(x[i]) || x[i] < low) low = x[i];
      if (std::isnan(x[i]) || x[i] > high) high = x[i];
    }
    const Found found = extremes(x, Type::float32, layout);
    EXPECT_TRUE(std::ranges::equal(found.low, expected.low, reference::same)) << layout.columns;
    EXPECT_TRUE(std::ranges::equal(found.high, expected.high, reference::same)) << layout.columns;
  }

  void check_histogram(std::vector<float> x) {
    std::vector<int64_t> counts(1 << 16, 5);
    std::vector<int64_t> expected = counts;
    for (const float value : x) ++expected[std::bit_cast<uint32_t>(value) / 65536];
    const Source source{place(x), Type::float32};
    int64_t* placed = place(counts);
    run(
        std::ssize(x), [&](int64_t begin, int64_t end) { cpu::histogram(source, placed, begin, end); },
        [&](auto stream) { cuda::histogram(source, std::ssize(x), placed, {}, stream); });
    EXPECT_EQ(counts, expected);
  }
};

TEST_P(StatisticsKernel, FindsEachSlicesExtremes) {
  for (const Layout& layout : kLayouts) {
    for (const float shift : {0.0F, 10.0F, -10.0F}) {
      std::vector<float> x = normal_values(layout.size());
      for (float& value : x) value += shift;
      check_extremes(x, layout);
    }
  }
}

TEST_P(StatisticsKernel, LeavesOutMasksAndKeepsNan) {
  const float above_masks = std::nextafter(-FLT_MAX / 2, 0.0F);
  for (const Layout& layout : kLayouts) {
    for (const float odd : {-INFINITY, -FLT_MAX, -FLT_MAX / 2, above_masks, INFINITY, NAN, -NAN}) {
      for (const size_t step : {1, 3, 997}) {
        std::vector<float> x = normal_values(layout.size());
        for (size_t i = 0; i < x.size(); i += step) x[x.size() - 1 - i] = odd;
        check_extremes(x, layout);
      }
    }
  }
}

TEST_P(StatisticsKernel, MasksOnlyTheLowestFloat16) {
  const std::vector<uint16_t> halves{0xFC00, 0xFBFF, 0xFBFE, 0x3C00};  // -inf, -65504, -65472, 1
  const Found found = extremes(halves, Type::float16, {2, 2, 2, 2});
  EXPECT_EQ(found.low, (std::vector<float>{INFINITY, -65472}));
  EXPECT_EQ(found.high, (std::vector<float>{-INFINITY, 1}));
}

TEST_P(StatisticsKernel, CountsEveryBin) {
  std::vector<float> x;
  for (uint32_t bin = 0; bin < 1 << 16; ++bin) {
    for (const uint32_t rest : {0, 0xFFFF}) x.push_back(std::bit_cast<float>(bin << 16 | rest));
  }
  check_histogram(x);
}

TEST_P(StatisticsKernel, CountsTheZerosOfARelu) {
  for (const int64_t size : {1, 17, 1025, 20011}) {
    std::vector<float> x = normal_values(size);
    for (float& value : x) value = std::max(value, 0.0F);
    check_histogram(x);
  }
  check_histogram(std::vector<float>(3001));
}

WRAPQ_ON_EACH_BACKEND(StatisticsKernel);

}  // namespace
}  // namespace wrapq::kernels
