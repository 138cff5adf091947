#pragma once

#include <map>
#include <vector>

#include "wrapq/core/step.h"

namespace wrapq {

/// What the fitted samples put in each channel of a site, on the CPU.
struct ChannelRecord {
  /// As if the site's tensor had been divided.
  void divide(const Tensor& factor);

  Tensor low;
  Tensor high;
  Tensor mean;
  Tensor mean_square;
  /// The fraction of values that are not zero.
  Tensor nonzero;
};

using ChannelRecords = std::map<const Site*, ChannelRecord>;

/// Runs the float model on the fitted samples. Sites that none reaches are left out.
ChannelRecords record_channels(ModelFit& fit, const std::vector<const Site*>& sites);

}  // namespace wrapq
