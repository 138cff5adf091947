#pragma once

#include <cstdint>

#include "wrapq/analysis/verdict.h"

namespace wrapq {

/// Sums up how two language models' predictions differ, some rows of logits at a time.
class PredictionTally {
 public:
  /// Logits are [rows, vocabulary]. `next` may be undefined, or has the tokens that follow the first rows.
  void add(const Tensor& expected, const Tensor& actual, const Tensor& next);
  Verdict::Predictions result() const;

 private:
  int64_t tokens_ = 0;
  int64_t agreeing_ = 0;
  double divergence_ = 0;
  int64_t predicted_ = 0;
  double reference_loss_ = 0;
  /// Of each token's loss less the float model's.
  double added_loss_ = 0;
  double added_loss_squares_ = 0;
};

}  // namespace wrapq
