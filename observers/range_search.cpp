#include "observers/range_search.h"

#include <ATen/ops/from_blob.h>

#include <cmath>
#include <limits>
#include <set>
#include <vector>

namespace wrapq::observers {
namespace {

constexpr double kCoarseOctaves = 0.5;
constexpr int kCoarseSteps = 24;
constexpr int kRefinements = 3;
/// Each refinement cuts the step into this many.
constexpr int kSubdivisions = 4;

Tensor borrowed_tensor(const float* values, int64_t size) {
  return at::from_blob(const_cast<float*>(values), {size}, at::TensorOptions(at::kFloat));
}

class BoundsSearch {
 public:
  enum class End : std::uint8_t { both, low, high };

  BoundsSearch(Bounds extremes, Spec spec, const GridCost& cost)
      : extremes_(extremes), best_(extremes), spec_(std::move(spec)), cost_(cost) {
    spec_.granularity = Granularity::tensor;
    spec_.axis.reset();
    spec_.group_size = 0;
  }

  Bounds best() const { return best_; }

  void scan(End end) {
    // Within one power-of-two scale only the zero point moves, and just a few reaches give a good one.
    const int density = spec_.power_of_two ? kSubdivisions : 1;
    std::vector<double> reaches;
    for (int i = 0; i <= kCoarseSteps * density; ++i)
      reaches.push_back(reach(extremes_, end) * std::exp2(-i * kCoarseOctaves / density));
    try_reaches(end, reaches);
    refine(end);
  }

  void refine(End end) {
    double octaves = kCoarseOctaves;
    for (int round = 0; round < kRefinements; ++round) {
      octaves /= kSubdivisions;
      std::vector<double> reaches;
      for (int i = kSubdivisions - 1; i > -kSubdivisions; --i) {
        const double candidate = reach(best_, end) * std::exp2(i * octaves);
        if (i != 0 && candidate <= reach(extremes_, end)) reaches.push_back(candidate);
      }
      try_reaches(end, reaches);
    }
  }

 private:
  /// How far `end` lies from zero.
  static double reach(Bounds bounds, End end) {
    if (end == End::both) return bounds.peak();
    return end == End::low ? -bounds.low : bounds.high;
  }

  void try_reaches(End end, const std::vector<double>& reaches) {
    std::vector<float> lows;
    std::vector<float> highs;
    for (const double reach : reaches) {
      lows.push_back(end == End::high ? best_.low : extremes_.clamp(-reach));
      highs.push_back(end == End::low ? best_.high : extremes_.clamp(reach));
    }
    const auto count = std::ssize(reaches);
    const auto [scales, zero_points] =
        scaling_for({borrowed_tensor(lows.data(), count), borrowed_tensor(highs.data(), count)}, spec_);
    const auto format = Format::named(spec_.format);
    for (int64_t i = 0; i < count; ++i) {
      const double scale = scales.const_data_ptr<float>()[i];
      const double zero_point = zero_points.const_data_ptr<int32_t>()[i];
      if (!tried_.emplace(scale, zero_point).second) continue;
      const double cost = cost_({spec_, format, {scales[i], zero_points[i]}, scale, zero_point});
      // The margin keeps rounding noise from favouring a narrower range.
      if (cost < least_ * (1 - 1e-9)) {
        least_ = cost;
        best_ = {lows[i], highs[i]};
      }
    }
  }

  Bounds extremes_;
  Bounds best_;
  double least_ = std::numeric_limits<double>::infinity();
  std::set<std::pair<double, double>> tried_;
  Spec spec_;
  const GridCost& cost_;
};

}  // namespace

Eigen::ArrayXf Grid::round(const Eigen::ArrayXf& values) const {
  const auto rounded = fake_quantize(borrowed_tensor(values.data(), values.size()), spec, scaling);
  return Eigen::ArrayXf::Map(rounded.const_data_ptr<float>(), values.size());
}

Bounds cheapest_bounds(Bounds extremes, const Spec& spec, const GridCost& cost) {
  using enum BoundsSearch::End;
  BoundsSearch search(extremes, spec, cost);
  search.scan(both);
  if (!spec.is_symmetric() && extremes.low < 0 && extremes.high > 0) {
    for (const auto end : {high, low}) search.scan(end);
    for (const auto end : {high, low}) search.refine(end);
  }
  return search.best();
}

}  // namespace wrapq::observers
