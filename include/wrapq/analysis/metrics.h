#pragma once

#include <functional>
#include <string>
#include <vector>

#include "wrapq/core/model.h"

namespace wrapq {

/// A measure of a model's float outputs on one sample.
struct Metric {
  using Outputs = std::vector<Tensor>;

  std::string name;
  /// NaN if the sample has no say. Given the float outputs twice, it gives the float model's score.
  std::function<double(const Outputs& expected, const Outputs& actual, const Batch& sample)> score;
  bool higher_is_better = true;
  /// The loss of mean score that counts as none, unless the user says otherwise.
  double tolerance = 0.01;
  /// Turns a mean score into the figure that reports show. Empty: the score itself.
  std::function<double(double)> shown;
};

/// "sqnr", "cosine", "top1", "perplexity", "kl", "precision" or "recall".
WRAPQ_API Metric metric_named(const std::string& name);

/// The built-in metrics that suit a model with these outputs. The first is the one to decide by.
WRAPQ_API std::vector<Metric> usual_metrics(const Metric::Outputs& outputs, const Batch& sample);

}  // namespace wrapq
