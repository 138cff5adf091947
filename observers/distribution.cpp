#include "observers/distribution.h"

#include <ATen/ops/scalar_tensor.h>

#include <bit>
#include <vector>

namespace wrapq::observers {
namespace {

/// A bin's index is a sign bit, and a magnitude that grows with the value's.
constexpr uint32_t kSignBin = 0x8000;
constexpr uint32_t kInfinityBin = 0x7f80;
/// Of the peak: far below the finest step of any format.
constexpr float kNegligibleShare = 0x1p-24F;

struct HostBin {
  float lower;
  float upper;
  int64_t count;
};

/// The least and greatest float of a magnitude's bin. The first holds zero, and denormals that count as zero.
HostBin magnitude_bin(uint32_t magnitude, int64_t count) {
  if (magnitude == 0) return {0, 0, count};
  return {std::bit_cast<float>(magnitude << 16), std::bit_cast<float>(magnitude << 16 | 0xffff), count};
}

uint32_t magnitude_of(float value) { return std::bit_cast<uint32_t>(value) >> 16 & (kSignBin - 1); }

std::vector<HostBin> occupied_bins(const int64_t* counts, Bounds extremes, bool folded) {
  // Mask values lie below the least value, which is how they are left out.
  const auto deepest = extremes.low <= 0 ? magnitude_of(extremes.low) : 0;
  std::vector<HostBin> bins;
  for (uint32_t magnitude = deepest + 1; !folded && magnitude-- > 0;) {
    const auto bin = magnitude_bin(magnitude, counts[kSignBin | magnitude]);
    if (bin.count > 0) bins.push_back({extremes.clamp(-bin.upper), extremes.clamp(-bin.lower), bin.count});
  }
  const auto limits = folded ? Bounds{0, extremes.peak()} : extremes;
  for (uint32_t magnitude = 0; magnitude < kInfinityBin; ++magnitude) {
    const auto negatives = folded && magnitude <= deepest ? counts[kSignBin | magnitude] : 0;
    const auto bin = magnitude_bin(magnitude, counts[magnitude] + negatives);
    if (bin.count > 0) bins.push_back({limits.clamp(bin.lower), limits.clamp(bin.upper), bin.count});
  }
  return bins;
}

}  // namespace

Distribution::Distribution(const HistogramObserver& observer, Values values) {
  const auto seen = observer.extremes();
  extremes = {seen.low.item<float>(), seen.high.item<float>()};
  device = seen.low.device();
  const auto host = observer.counts().cpu();
  auto bins = occupied_bins(host.const_data_ptr<int64_t>(), extremes, values == Values::magnitudes);
  if (values == Values::non_zero) {
    const auto floor = extremes.peak() * kNegligibleShare;
    std::erase_if(bins, [&](const HostBin& bin) { return std::max(-bin.lower, bin.upper) <= floor; });
  }
  lower = Eigen::ArrayXf::NullaryExpr(std::ssize(bins), [&](Eigen::Index i) { return bins[i].lower; });
  upper = Eigen::ArrayXf::NullaryExpr(std::ssize(bins), [&](Eigen::Index i) { return bins[i].upper; });
  counts = Eigen::ArrayXd::NullaryExpr(std::ssize(bins),
                                       [&](Eigen::Index i) { return static_cast<double>(bins[i].count); });
}

double Distribution::quantile(double share) const {
  if (counts.size() == 0) return 0;
  double left = share * counts.sum();
  Eigen::Index bin = 0;
  while (bin + 1 < counts.size() && left > counts[bin]) left -= counts[bin++];
  return lower[bin] + (upper[bin] - lower[bin]) * left / counts[bin];
}

Range Distribution::range(Bounds bounds) const {
  const auto options = at::TensorOptions(at::kFloat).device(device);
  return {at::scalar_tensor(extremes.clamp(bounds.low), options),
          at::scalar_tensor(extremes.clamp(bounds.high), options)};
}

}  // namespace wrapq::observers
