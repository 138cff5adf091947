// The observers that clip, each against a slow search over the values themselves.
#include <cmath>

#include "observers/observed.h"
#include "support/refusal.h"

namespace wrapq {
namespace {

class Clipping : public testing::Test {
 protected:
  Clipping() { at::manual_seed(0); }
};

Tensor squared_errors(const Tensor& x, const Spec& spec, const Range& range) {
  return (fake_quantize(x, spec, scaling_for(range, spec)) - x).to(at::kDouble).square();
}

double least_mean_error(const Tensor& x, const Spec& spec) {
  const auto [low, high] = x.aminmax();
  const int steps = spec.is_symmetric() ? 100 : 16;
  double least = INFINITY;
  for (int i = 1; i <= steps; ++i) {
    for (int j = 1; j <= steps; ++j) {
      if (spec.is_symmetric() && i != j) continue;
      least =
          std::min(least, squared_errors(x, spec, {low * i / steps, high * j / steps}).mean().item<double>());
    }
  }
  return least;
}

/// The published search: a histogram of magnitudes, cut after `kept` bins and merged to `levels`.
double textbook_divergence(const Tensor& counts, int64_t kept, int64_t levels) {
  const auto inside = counts.slice(0, 0, kept);
  const auto occupied = inside.gt(0).to(at::kDouble);
  const auto level = ((at::arange(kept) + 0.5) * (levels - 1) / kept).round().to(at::kLong);
  const auto per_level = [&](const Tensor& x) {
    return at::zeros({levels}, at::kDouble).index_add(0, level, x);
  };
  const auto q = (per_level(inside) / per_level(occupied)).index_select(0, level).masked_select(inside > 0);
  const auto p = inside.masked_select(inside > 0);
  p[-1] += counts.slice(0, kept).sum();
  return (p / p.sum() * (p / p.sum() / (q / q.sum())).log()).sum().item<double>();
}

TEST_F(Clipping, PercentileMatchesSorting) {
  const auto x = laplace_sample({200000}) + 0.7;
  for (const double percentile : {90.0, 99.0, 99.9, 100.0}) {
    Spec spec{.observer = "percentile", .observer_options = {{"percentile", percentile}}};
    const auto expect_near = [](const Tensor& found, const Tensor& sorted) {
      EXPECT_NEAR(found.item<float>() / sorted.item<float>(), 1, 1.0 / 128);
    };
    expect_near(observed_range(spec, {x}).high, x.abs().quantile(percentile / 100).minimum(x.max()));
    spec.symmetric = false;
    const auto range = observed_range(spec, {x});
    expect_near(range.low, x.quantile((100 - percentile) / 200));
    expect_near(range.high, x.quantile((100 + percentile) / 200));
  }
}

TEST_F(Clipping, RefusesWhatItCannotDo) {
  for (const double percentile : {0.999, 100.1}) {
    EXPECT_REFUSED(
        make_observer({.observer = "percentile", .observer_options = {{"percentile", percentile}}}),
        "'percentile' must be above 50");
  }
  EXPECT_REFUSED(make_observer({.granularity = Granularity::channel, .observer = "percentile"}),
                 "not 'channel'");
  EXPECT_REFUSED(make_observer({.group_size = 32, .observer = "entropy"}), "not 'group'");
}

TEST_F(Clipping, MseIsAsGoodAsBruteForce) {
  const std::map<std::string, Tensor> samples{{"normal", at::randn({30000})},
                                              {"laplace", laplace_sample({30000})},
                                              {"skewed", at::randn({30000}).exp() - 2},
                                              {"gelu", at::gelu(at::randn({30000}) * 2)}};
  for (const auto& [name, x] : samples) {
    for (const char* format : {"int2", "uint3", "int4", "uint4", "int8", "uint8", "int12", "uint16",
                               "fp8_e4m3", "fp8_e5m2", "fp4_e2m1", "nf4"}) {
      for (const bool power_of_two : {false, true}) {
        const Spec spec{.format = format, .power_of_two = power_of_two, .observer = "mse"};
        const auto error = squared_errors(x, spec, observed_range(spec, {x})).mean().item<double>();
        EXPECT_LE(error, 1.04 * least_mean_error(x, spec)) << name << ", " << spec.describe();
      }
    }
  }
}

TEST_F(Clipping, MseKeepsAnOutlierOnlyIfItOutweighsTheRest) {
  const auto x = at::cat({at::randn({1000000}), at::full({1}, 300.0F)});
  EXPECT_LT(observed_range({.format = "int4", .observer = "mse"}, {x}).high.item<float>(), 4);
  EXPECT_GT(observed_range({.format = "int16", .observer = "mse"}, {x}).high.item<float>(), 295);
}

TEST_F(Clipping, MseSearchesEachSlice) {
  const auto x = laplace_sample({12, 100}) * at::logspace(-2, 2, 12).unsqueeze(1);
  for (Spec spec : {Spec{.format = "int3", .granularity = Granularity::channel},
                    Spec{.format = "uint4", .group_size = 32}}) {
    spec.observer = "mse";
    const auto errors = [&](const Range& range) {
      std::vector<Tensor> sums;
      for (const auto& part : squared_errors(x, spec, range).split(spec.group_size > 0 ? 32 : 100, 1))
        sums.push_back(part.sum(1));
      return at::stack(sums, 1);
    };
    const auto whole = slice_range(x, spec);
    auto least = errors(whole);
    for (int i = 4; i < 20; ++i)
      least = least.minimum(errors({whole.low * (i / 20.0), whole.high * (i / 20.0)}));
    const auto found = errors(observed_range(spec, {x}));
    EXPECT_TRUE(found.le(least * 1.02).all().item<bool>()) << spec.describe();
    EXPECT_LT(found.div(errors(whole)).mean().item<double>(), 0.98);
  }
}

TEST_F(Clipping, SlicedMseKeepsTheWidestAndIgnoresMasks) {
  const Spec spec{.format = "int4", .granularity = Granularity::channel, .observer = "mse"};
  const auto a = laplace_sample({8, 64});
  const auto b = laplace_sample({8, 64});
  const auto masks = at::full({8, 3}, -INFINITY);
  const auto widest = observed_range(spec, {a}).high.maximum(observed_range(spec, {b}).high);
  const auto worker = make_observer(spec);
  for (const auto& batch : {a, masks, at::cat({b, masks}, 1)}) worker->observe(batch);
  const auto merged = make_observer(spec);
  merged->merge(worker->state());
  EXPECT_TRUE(merged->range(spec).high.equal(widest));
  EXPECT_REFUSED(observed_range(spec, {a.masked_fill(a > 2, NAN)}), "NaN");
}

TEST_F(Clipping, EntropyIsNearTheTextbookOptimum) {
  for (const auto& x : {laplace_sample({2000000}), at::randn({2000000}).exp()}) {
    const auto peak = x.abs().max().item<double>();
    const auto counts = x.abs().to(at::kDouble).histc(2048, 0, peak);
    for (const int bits : {4, 6}) {
      const int64_t levels = 1 << (bits - 1);
      double least = INFINITY;
      for (int64_t kept = 128; kept <= 2048; kept += 8)
        least = std::min(least, textbook_divergence(counts, kept, levels));
      const auto high =
          observed_range({.format = fmt::format("int{}", bits), .observer = "entropy"}, {x}).high;
      // The divergence jumps where a bin changes its level, so the cut is tried on both sides.
      const auto kept = static_cast<int64_t>(high.item<double>() / peak * 2048);
      const double found =
          std::min(textbook_divergence(counts, kept, levels), textbook_divergence(counts, kept + 1, levels));
      EXPECT_LE(found, 1.05 * least) << bits << " bits, " << kept << " bins";
    }
  }
}

TEST_F(Clipping, EntropyClipsOutliersUnlessTheFormatHasRoom) {
  const auto x = at::cat({at::randn({500000}), at::tensor({-80.0F, 100.0F})});
  for (const char* format : {"int8", "uint8"}) {
    const auto [low, high] = bounds_of(observed_range({.format = format, .observer = "entropy"}, {x}));
    EXPECT_THAT((std::array{-low, high}), testing::Each(testing::AllOf(testing::Gt(3), testing::Lt(15))))
        << format;
  }
  EXPECT_THAT(bounds_of(observed_range({.format = "int16", .observer = "entropy"}, {x})),
              testing::Pair(-80, 100));
}

}  // namespace
}  // namespace wrapq
