#include "analysis/prediction_tally.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <cmath>

namespace wrapq {

void PredictionTally::add(const Tensor& expected, const Tensor& actual, const Tensor& next) {
  const Tensor reference = expected.log_softmax(1, at::kFloat);
  const Tensor excess = actual.log_softmax(1, at::kFloat).neg_().add_(reference);
  if (next.defined() && next.numel() > 0) {
    const Tensor targets = next.to(reference.device(), at::kLong).unsqueeze(1);
    const Tensor added = excess.gather(1, targets).to(at::kCPU, at::kDouble);
    predicted_ += next.numel();
    reference_loss_ -= reference.gather(1, targets).to(at::kCPU, at::kDouble).sum().item<double>();
    added_loss_ += added.sum().item<double>();
    added_loss_squares_ += added.square().sum().item<double>();
  }
  tokens_ += expected.size(0);
  agreeing_ += (expected.argmax(1) == actual.argmax(1)).sum().item<int64_t>();
  divergence_ += reference.exp_().mul_(excess).sum().item<double>();
}

Verdict::Predictions PredictionTally::result() const {
  const auto tokens = static_cast<double>(tokens_);
  // Rounding may leave the divergence of equal distributions just below zero.
  Verdict::Predictions result{std::max(divergence_ / tokens, 0.0), static_cast<double>(agreeing_) / tokens,
                              tokens_};
  if (predicted_ == 0) return result;
  const auto count = static_cast<double>(predicted_);
  const double added = added_loss_ / count;
  const double standard_error = std::sqrt(std::max(added_loss_squares_ / count - added * added, 0.0) / count);
  const double reference = std::exp(reference_loss_ / count);
  result.perplexity = {reference, reference * std::exp(added),
                       std::exp(added) * -std::expm1(-2 * standard_error)};
  return result;
}

}  // namespace wrapq
