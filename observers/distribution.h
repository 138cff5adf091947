#pragma once

#include <Eigen/Core>
#include <algorithm>

#include "wrapq/observers/histogram.h"

namespace wrapq::observers {

struct Bounds {
  float low = 0;
  float high = 0;

  float peak() const { return std::max(-low, high); }
  float clamp(double value) const { return static_cast<float>(std::clamp<double>(value, low, high)); }
};

/// The non-empty bins of a histogram on the host, in ascending order. Values count as spread evenly in a bin.
struct Distribution {
  enum class Values : std::uint8_t {
    all,
    magnitudes,
    /// Without those that every range rounds to zero at no cost worth counting, such as a ReLU's zeros.
    non_zero,
  };

  /// Leaves out mask values, and cuts the outermost bins at the extremes. Throws before any data.
  Distribution(const HistogramObserver& observer, Values values);

  /// The value below which `share` of the values lie.
  double quantile(double share) const;
  /// `bounds`, within the extremes, as tensors on the observer's device.
  Range range(Bounds bounds) const;

  /// Of the values themselves, also for magnitudes.
  Bounds extremes;
  at::Device device = at::kCPU;
  Eigen::ArrayXf lower;
  Eigen::ArrayXf upper;
  Eigen::ArrayXd counts;
};

}  // namespace wrapq::observers
