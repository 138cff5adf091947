#pragma once

#include "wrapq/observers/min_max.h"

namespace wrapq {

/// The base of observers that choose one range for a whole tensor from the distribution of its values.
///
/// The bins are those of `wrapq::histogram`, 128 to an octave. They need no range in advance and merge
/// exactly, so the result depends on neither the order of the batches nor how they were shared out.
class WRAPQ_API HistogramObserver : public Observer {
 public:
  void observe(const Tensor& x) override;
  TensorMap state() const override;
  void merge(const TensorMap& state) override;
  void reset() override;

  /// Int64 [kHistogramBins], mask values included. Undefined before any data.
  const Tensor& counts() const { return counts_; }
  /// The exact least and greatest values, mask values left out. Throws before any data.
  Range extremes() const { return extremes_.range({}); }

 private:
  void allocate(at::Device device);

  Tensor counts_;
  MinMaxObserver extremes_;
};

}  // namespace wrapq
