// What holds for every observer.
#include <cmath>
#include <limits>

#include "observers/observed.h"
#include "support/refusal.h"
#include "wrapq/core/quantizer.h"

namespace wrapq {
namespace {

using testing::Pair;

class EveryObserver : public testing::TestWithParam<std::string> {
 protected:
  EveryObserver() { at::manual_seed(0); }
  std::pair<float, float> bounds(const std::vector<Tensor>& batches) const {
    return bounds_of(observed_range(spec, batches));
  }

  Spec spec{.format = "uint8", .observer = GetParam()};
};

INSTANTIATE_TEST_SUITE_P(Observers, EveryObserver,
                         testing::Values("minmax", "moving_average", "percentile", "entropy", "mse"),
                         [](const auto& info) { return info.param; });

TEST_P(EveryObserver, HasNoRangeBeforeDataOrAfterReset) {
  const auto observer = make_observer(spec);
  observer->observe(at::zeros({0, 4}));
  observer->merge(make_observer(spec)->state());
  EXPECT_REFUSED(observer->range(spec), "no data");
  observer->observe(at::full({3}, 9.0));
  observer->reset();
  EXPECT_REFUSED(observer->range(spec), "no data");
  observer->observe(at::ones({3}));
  EXPECT_THAT(bounds_of(observer->range(spec)), Pair(1, 1));
}

TEST_P(EveryObserver, CoversDegenerateData) {
  for (const char* format : {"int8", "uint8", "int4", "int16", "fp8_e4m3", "nf4"}) {
    SCOPED_TRACE(spec.format = format);
    EXPECT_THAT(bounds({at::zeros({100})}), Pair(0, 0));
    EXPECT_THAT(bounds({at::full({100}, 0.3F)}), Pair(0.3F, 0.3F));
    EXPECT_THAT(bounds({at::zeros({0}), at::scalar_tensor(-7.1F)}), Pair(-7.1F, -7.1F));
    EXPECT_THAT(bounds({at::full({4}, -INFINITY)}), Pair(0, 0));
    EXPECT_THAT(bounds({at::cat({at::zeros({100000}), at::ones({1})})}), Pair(0, 1));
    EXPECT_THAT(bounds({at::randint(2, {1000}) * 2.0 - 1}), Pair(-1, 1));
    for (const auto& x : {at::rand({50000}) + 5, -at::rand({50000}) - 5}) {
      const auto rounded = fake_quantize(x, spec, scaling_for(observed_range(spec, {x}), spec));
      EXPECT_LT((rounded - x).abs().mean().item<float>(), spec.format.ends_with('4') ? 0.5 : 0.15);
    }
  }
}

TEST_P(EveryObserver, DoesNotDependOnTheUnit) {
  const auto x = laplace_sample({20000});
  const auto [low, high] = bounds({x});
  for (const float unit : {0x1p-80F, 0x1p100F})
    EXPECT_THAT(bounds({x * unit}), Pair(low * unit, high * unit));
}

TEST_P(EveryObserver, IsNotMisledByARelusZeros) {
  const auto x = at::randn({200000}).sub(1).relu();
  const auto [low, high] = bounds({x});
  EXPECT_EQ(low, 0);
  EXPECT_GT(high, 2.4);
  EXPECT_LE(high, x.max().item<float>());
}

TEST_P(EveryObserver, IgnoresMaskValues) {
  const std::vector<std::pair<at::ScalarType, float>> lowest{
      {at::kFloat, std::numeric_limits<float>::lowest()},
      {at::kHalf, -65504},
      {at::kBFloat16, std::numeric_limits<at::BFloat16>::lowest()}};
  for (const char* format : {"int8", "uint8"}) {
    spec.format = format;
    for (const auto& [dtype, fill] : lowest) {
      const auto x = at::randn({20000}).to(dtype);
      const auto masks = at::tensor({fill, -INFINITY}).to(dtype).repeat({9000});
      EXPECT_EQ(bounds({masks, at::cat({x, masks}), masks}), bounds({x})) << dtype;
    }
  }
}

TEST_P(EveryObserver, RemembersNanAndInfinity) {
  for (const float bad : {NAN, INFINITY}) {
    EXPECT_REFUSED(bounds({at::ones({2}), at::tensor({1.0F, bad}), at::ones({2})}), "NaN or +inf");
  }
}

TEST_P(EveryObserver, IsRestoredFromACopyOfItsState) {
  const auto observer = make_observer(spec);
  observer->observe(at::randn({5000}));
  observer->observe(at::randn({5000}) * 2);
  const auto before = bounds_of(observer->range(spec));
  const auto state = observer->state();
  observer->observe(at::randn({5000}) * 9);
  const auto restored = make_observer(spec);
  restored->merge(state);
  for (const auto& [key, tensor] : state) tensor.zero_();
  restored->range(spec).high.zero_();
  EXPECT_EQ(bounds_of(restored->range(spec)), before);
  EXPECT_REFUSED(restored->merge({{"other", at::ones({1})}}), "observers of one kind");
}

TEST_P(EveryObserver, WorksInAndOutOfInferenceModeAndKeepsNoGraph) {
  const auto observer = make_observer(spec);
  {
    const c10::InferenceMode inference;
    observer->observe(at::ones({4}));
  }
  observer->observe(at::ones({4}).requires_grad_());
  observer->merge(observer->state());
  EXPECT_FALSE(observer->range(spec).high.requires_grad());
}

TEST_P(EveryObserver, RefusesAnUnknownOption) {
  spec.observer_options["bins"] = 10;
  EXPECT_REFUSED(make_observer(spec), "'" + GetParam() + "' has no option 'bins'");
}

TEST(Observers, DependOnNeitherOrderNorWorkers) {
  at::manual_seed(0);
  const auto a = at::randn({3000}) * 1e-3;
  const auto b = laplace_sample({4000});
  const auto c = at::randn({2000}) * 5 + 3;
  for (const char* name : {"minmax", "percentile", "entropy", "mse"}) {
    const Spec spec{.format = "uint4", .observer = name};
    const auto whole = bounds_of(observed_range(spec, {at::cat({a, b, c})}));
    EXPECT_EQ(bounds_of(observed_range(spec, {c, a, b})), whole) << name;
    const auto merged = make_observer(spec);
    for (const auto& share : {b, c, a}) {
      const auto worker = make_observer(spec);
      worker->observe(share);
      merged->merge(worker->state());
    }
    EXPECT_EQ(bounds_of(merged->range(spec)), whole) << name;
  }
}

class HalfPeakObserver : public Observer {
 public:
  void observe(const Tensor& x) override { peak_ = std::max(peak_, x.abs().max().item<float>()); }
  Range range(const Spec& /*spec*/) const override {
    return {at::scalar_tensor(-peak_ / 2), at::scalar_tensor(peak_ / 2)};
  }

 private:
  float peak_ = 0;
};

TEST(Observers, AUsersOwnSetsTheScale) {
  register_observer("half_peak", [](const Spec&) { return std::make_shared<HalfPeakObserver>(); });
  Quantizer quantizer("x", {.observer = "half_peak"});
  quantizer(at::tensor({-254.0F, 3.0F}));
  quantizer.freeze();
  EXPECT_TRUE(quantizer(at::tensor({200.0F, 3.4F})).equal(at::tensor({127.0F, 3.0F})));
}

}  // namespace
}  // namespace wrapq
