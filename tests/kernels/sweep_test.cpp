#include <random>

#include "backends.h"
#include "reference.h"

namespace wrapq::kernels {
namespace {

using Floats = std::vector<float>;

/// A block to round, with the shapes of `Sweep`.
struct Block {
  Block(const Format& format, int64_t columns, int64_t outputs, int64_t candidates)
      : columns(columns), outputs(outputs), candidates(candidates) {
    std::mt19937 random(columns);
    const auto uniform = [&](int64_t count, float low, float high) {
      Floats values(count);
      for (float& value : values) value = std::uniform_real_distribution<float>(low, high)(random);
      return values;
    };
    wanted = uniform(columns * outputs, -1, 1);
    start = uniform(columns * outputs, -0.1F, 0.1F);
    for (size_t i = 0; i < start.size(); ++i) start[i] += wanted[i];
    feedback = uniform(columns * columns, -0.1F, 0.1F);
    costs = uniform(columns, 0.5F, 2);
    scales = uniform(candidates * outputs, 0.7F / format.highest(), 2 / format.highest());
    for (int64_t i = 0; i < outputs; ++i) zero_points.push_back(format.is_signed ? 0 : 5 + i % 4);
  }

  /// One output's values under one scale, and their cost. Volatile keeps each product from being fused.
  std::pair<Floats, float> sweep(const reference::Table& table, int64_t output, float scale) const {
    Floats values;
    float cost = 0;
    for (int64_t k = 0; k < columns; ++k) {
      float x = start[k * outputs + output];
      for (int64_t j = 0; j < k; ++j) {
        const volatile float passed = feedback[k * columns + j] * (wanted[j * outputs + output] - values[j]);
        x += passed;
      }
      const auto level = table.nearest(x / scale, static_cast<int>(zero_points[output]));
      values.push_back(static_cast<float>(level.value) * scale);
      const volatile float price = costs[k] * (x - values[k]) * (x - values[k]);
      cost += price;
    }
    return {values, cost};
  }

  int64_t columns, outputs, candidates;
  Floats start, wanted, feedback, costs, scales, zero_points;
};

class SweepKernel : public OnEachBackend {
 protected:
  void check(const reference::Table& table, int64_t columns, int64_t outputs, int64_t candidates) {
    const Format format = Format::named(table.name);
    Block block(format, columns, outputs, candidates);
    Floats values(columns * outputs, NAN);
    Floats chosen(outputs, NAN);
    const Sweep job{format,
                    columns,
                    outputs,
                    candidates,
                    place(block.start),
                    place(block.wanted),
                    place(block.feedback),
                    place(block.costs),
                    place(block.scales),
                    place(block.zero_points),
                    place(values),
                    place(chosen)};
    Floats room(cuda::sweep_room(job), NAN);
    run(
        outputs, [&](int64_t begin, int64_t end) { cpu::sweep(job, begin, end); },
        [&](auto stream) { cuda::sweep(job, place(room), stream); });
    for (int64_t output = 0; output < outputs; ++output) {
      Floats costs;
      for (int64_t i = 0; i < candidates; ++i)
        costs.push_back(block.sweep(table, output, block.scales[i * outputs + output]).second);
      const float scale = block.scales[(std::ranges::min_element(costs) - costs.begin()) * outputs + output];
      ASSERT_EQ(chosen[output], scale) << table.name << ", output " << output;
      const Floats expected = block.sweep(table, output, scale).first;
      for (int64_t k = 0; k < columns; ++k)
        ASSERT_EQ(values[k * outputs + output], expected[k]) << table.name << " at " << k << ", " << output;
    }
  }
};

TEST_P(SweepKernel, PassesErrorsOnUnderTheCheapestScale) {
  for (const reference::Table& table : reference::all_tables()) {
    const int bits = Format::named(table.name).bits;
    if (bits != 4 && bits != 8) continue;
    check(table, 1, 1, 1);
    check(table, 64, 70, 1);
    check(table, 37, 131, 5);
  }
}

WRAPQ_ON_EACH_BACKEND(SweepKernel);

}  // namespace
}  // namespace wrapq::kernels
