#pragma once

#include "wrapq/observers/histogram.h"

namespace wrapq {

/// "entropy": the range under which a tensor's rounded distribution diverges least from the float one.
class WRAPQ_API EntropyObserver : public HistogramObserver {
 public:
  explicit EntropyObserver(const Spec& spec = {});

  Range range(const Spec& spec) const override;
};

}  // namespace wrapq
