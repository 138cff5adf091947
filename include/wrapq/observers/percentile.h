#pragma once

#include "wrapq/observers/histogram.h"

namespace wrapq {

/// "percentile": covers the option `percentile` (99.99) percent of a tensor's values.
///
/// A symmetric spec clips the largest magnitudes; an asymmetric one clips equal shares at both ends.
class WRAPQ_API PercentileObserver : public HistogramObserver {
 public:
  explicit PercentileObserver(const Spec& spec = {});

  Range range(const Spec& spec) const override;

 private:
  double percentile_;
};

}  // namespace wrapq
