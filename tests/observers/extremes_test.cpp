// The observers that follow each slice's extremes.
#include <cmath>

#include "observers/observed.h"
#include "support/refusal.h"
#include "wrapq/observers/moving_average.h"

namespace wrapq {
namespace {

TEST(MinMaxObserver, FollowsChannelsAcrossRanks) {
  at::manual_seed(0);
  const auto a = at::randn({2, 3, 5});
  const auto b = at::randn({4, 5});
  const auto range = observed_range({.granularity = Granularity::channel, .axis = -1}, {a, b});
  const auto rows = at::cat({a.flatten(0, 1), b});
  EXPECT_TRUE(range.low.equal(rows.amin(0, true)));
  EXPECT_TRUE(range.high.equal(rows.amax(0, true)));
}

TEST(MinMaxObserver, FollowsGroupsWithAShortLastOne) {
  const auto range =
      observed_range({.group_size = 2}, {at::tensor({1.0F, -2.0F, 3.0F}), at::tensor({0.0F, 5.0F, -1.0F})});
  EXPECT_TRUE(range.low.equal(at::tensor({-2.0F, -1.0F})));
  EXPECT_TRUE(range.high.equal(at::tensor({5.0F, 3.0F})));
}

TEST(MinMaxObserver, RefusesSlicesThatChange) {
  EXPECT_REFUSED(observed_range({.granularity = Granularity::token}, {at::ones({1, 4}), at::ones({3, 4})}),
                 "[1, 1] and now have [3, 1]");
}

TEST(MovingAverageObserver, FollowsTheRecurrence) {
  at::manual_seed(0);
  const auto batches = at::randn({6, 3, 20}).unbind();
  auto high = batches[0].amax(1, true);
  for (size_t i = 1; i < batches.size(); ++i) high = 0.75 * high + 0.25 * batches[i].amax(1, true);
  const Spec spec{.granularity = Granularity::channel,
                  .observer = "moving_average",
                  .observer_options = {{"momentum", 0.25}}};
  EXPECT_TRUE(observed_range(spec, batches).high.allclose(high));
}

TEST(MovingAverageObserver, WeighsMergedStatesByTheirBatches) {
  MovingAverageObserver three;
  MovingAverageObserver one;
  for (int i = 0; i < 3; ++i) three.observe(at::tensor({-1.0F, 2.0F}));
  one.observe(at::tensor({-5.0F, 10.0F}));
  three.merge(one.state());
  EXPECT_THAT(bounds_of(three.range({})), testing::Pair(-2, 4));
}

TEST(MovingAverageObserver, RefusesAMomentumOutOfRange) {
  for (const double momentum : {0.0, 1.5, std::nan("")}) {
    EXPECT_REFUSED(MovingAverageObserver({.observer_options = {{"momentum", momentum}}}),
                   "'momentum' must be");
  }
}

}  // namespace
}  // namespace wrapq
