#pragma once

#include "wrapq/core/observer.h"

namespace wrapq {

/// "moving_average": an exponential average of each batch's extremes, at any granularity.
///
/// The option `momentum` (0.1) is the weight of the newest batch, as in torch's BatchNorm. The result depends
/// on the order of the batches, and merging weighs each side by its number of batches.
class WRAPQ_API MovingAverageObserver : public Observer {
 public:
  explicit MovingAverageObserver(const Spec& spec = {});

  void observe(const Tensor& x) override;
  Range range(const Spec& spec) const override;
  TensorMap state() const override;
  void merge(const TensorMap& state) override;
  void reset() override;

 private:
  /// Moves the average towards `range`: by `momentum`, or without one by its share of all the batches.
  void blend(const Range& range, const Tensor& batches, std::optional<double> momentum);

  Spec spec_;
  double momentum_;
  Range average_;
  /// For each slice, the batches that held a value for it.
  Tensor batches_;
};

}  // namespace wrapq
