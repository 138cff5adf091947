#pragma once

#include "wrapq/observers/histogram.h"

namespace wrapq {

/// "mse": the range with the least squared error from rounding and clipping together.
///
/// Per tensor it searches the histogram. At a finer granularity it searches each tensor as it passes, and
/// keeps every slice's widest result.
class WRAPQ_API MseObserver : public HistogramObserver {
 public:
  explicit MseObserver(const Spec& spec = {});

  void observe(const Tensor& x) override;
  Range range(const Spec& spec) const override;
  TensorMap state() const override;
  void merge(const TensorMap& state) override;
  void reset() override;

 private:
  Spec spec_;
  bool sliced_;
  MinMaxObserver widest_;
};

}  // namespace wrapq
