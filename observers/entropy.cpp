// Entropy calibration (Migacz, "8-bit Inference with TensorRT", 2017) minimizes sum p log(p / q) over bins of
// one width. p is the data, with what a range clips moved to the outermost bin that it keeps. q is the data
// that it keeps, spread evenly over the occupied bins that round to one value.
//
// Here q is not normalized again. If it were, a range that keeps a single bin would have no divergence at
// all.
#include "wrapq/observers/entropy.h"

#include <cmath>
#include <limits>
#include <vector>

#include "observers/checks.h"
#include "observers/range_search.h"

namespace wrapq {
namespace {

const bool kEntropyRegistered =
    register_observer("entropy", [](const Spec& spec) { return std::make_shared<EntropyObserver>(spec); });

/// From zero to the peak.
constexpr int kEvenBins = 2048;

/// The share of the data in each bin of one width, from minus the peak to the peak.
Eigen::ArrayXd even_shares(const observers::Distribution& data, double width) {
  Eigen::ArrayXd shares = Eigen::ArrayXd::Zero(2 * kEvenBins);
  const auto bin_at = [](double position) {
    return std::clamp(static_cast<int>(position), 0, 2 * kEvenBins - 1);
  };
  for (Eigen::Index i = 0; i < data.counts.size(); ++i) {
    const double from = data.lower[i] / width + kEvenBins;
    const double to = data.upper[i] / width + kEvenBins;
    const int first = bin_at(from);
    const int last = bin_at(to);
    for (int bin = first; bin <= last; ++bin) {
      const double overlap = std::min<double>(to, bin + 1) - std::max<double>(from, bin);
      shares[bin] += data.counts[i] * (first == last ? 1 : overlap / (to - from));
    }
  }
  return shares / shares.sum();
}

class Divergence {
 public:
  explicit Divergence(const observers::Distribution& data)
      : width_(double{data.extremes.peak()} / kEvenBins) {
    const auto shares = even_shares(data, width_);
    std::vector<int> occupied;
    for (int bin = 0; bin < shares.size(); ++bin) {
      if (shares[bin] > 0) occupied.push_back(bin);
    }
    shares_ = shares(occupied);
    terms_ = shares_ * shares_.log();
    const auto bins = Eigen::ArrayXi::Map(occupied.data(), std::ssize(occupied));
    centres_ = ((bins.cast<double>() + 0.5 - kEvenBins) * width_).cast<float>();
  }

  double operator()(const observers::Grid& grid) const {
    const auto [begin, end] = kept_bins(grid);
    if (begin == end) return std::numeric_limits<double>::infinity();
    const auto levels = grid.round(centres_);
    const double below = shares_.head(begin).sum();
    const double above = shares_.tail(shares_.size() - end).sum();
    double total = 0;
    for (Eigen::Index first = begin, next = begin; first < end; first = next) {
      while (next < end && levels[next] == levels[first]) ++next;
      total += of_level(first, next - first, first == begin ? below : 0, next == end ? above : 0);
    }
    return total;
  }

 private:
  /// The run of bins that `grid` does not clip.
  std::pair<Eigen::Index, Eigen::Index> kept_bins(const observers::Grid& grid) const {
    const double margin = (width_ + (grid.format.is_integer() ? grid.scale : 0)) / 2 * (1 + 1e-3);
    const double low = (grid.format.lowest() - grid.zero_point) * grid.scale - margin;
    const double high = (grid.format.highest() - grid.zero_point) * grid.scale + margin;
    return {std::lower_bound(centres_.begin(), centres_.end(), low) - centres_.begin(),
            std::upper_bound(centres_.begin(), centres_.end(), high) - centres_.begin()};
  }

  /// The part of `count` bins that round to one value, when the first gains `below` and the last `above`.
  double of_level(Eigen::Index first, Eigen::Index count, double below, double above) const {
    if (count == 1 && below + above == 0) return 0;
    const double kept = shares_.segment(first, count).sum();
    const auto gain = [&](Eigen::Index bin, double added) {
      return added == 0 ? 0 : (shares_[bin] + added) * std::log(shares_[bin] + added) - terms_[bin];
    };
    const double gains =
        count == 1 ? gain(first, below + above) : gain(first, below) + gain(first + count - 1, above);
    const double p_log_q = (kept + below + above) * std::log(kept / static_cast<double>(count));
    return std::max(0.0, terms_.segment(first, count).sum() + gains - p_log_q);
  }

  double width_;
  Eigen::ArrayXf centres_;
  Eigen::ArrayXd shares_;
  /// p log p.
  Eigen::ArrayXd terms_;
};

}  // namespace

EntropyObserver::EntropyObserver(const Spec& spec) {
  observers::refuse_unknown_options(spec, "entropy");
  observers::require_per_tensor(spec, "entropy");
}

Range EntropyObserver::range(const Spec& spec) const {
  // Zeros are exact in every range, and their spike would swamp the bins that share their level.
  const observers::Distribution data(*this, observers::Distribution::Values::non_zero);
  if (data.counts.size() < 2) return data.range(data.extremes);
  return data.range(observers::cheapest_bounds(data.extremes, spec, Divergence(data)));
}

}  // namespace wrapq
