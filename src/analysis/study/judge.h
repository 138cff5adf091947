#pragma once

#include "analysis/study/parts.h"

namespace wrapq {

/// The scores of one trial so far: for each metric, those of the first samples.
using Tally = std::vector<std::vector<double>>;

/// The samples in `data`, for a model that can tell them apart.
std::vector<Batch> samples_in(Model& model, const std::vector<Batch>& data);

/// Scores a model's outputs against the float ones.
class Judge {
 public:
  using Run = std::function<Metric::Outputs(size_t sample)>;

  /// With no `metrics`, those that suit the outputs.
  Judge(Model& model, std::vector<Batch> samples, std::vector<Metric> metrics, Progress progress);

  const std::vector<Batch>& samples() const { return samples_; }
  const Metric& metric() const { return metrics_.front(); }
  const Metric::Outputs& expected(size_t sample) const { return expected_.at(sample); }

  /// Goes on until the tally holds `count` samples.
  void extend(Tally& tally, size_t count, const Run& run) const;
  /// The same, for the model with only `rounded` on.
  void extend(Tally& tally, size_t count, const Quantizers& rounded) const;
  Trial trial(const std::string& name, const Tally& tally) const;
  Trial trial(const Part& part, const Tally& tally) const;
  /// On all samples.
  Trial measure(const Part& part) const;
  Trial of_float() const;
  /// All parts on a few samples, and the worse on more. The `worst` get all samples.
  std::vector<Trial> rank(const std::vector<Part>& parts, size_t worst) const;

 private:
  Model& model_;
  std::vector<Batch> samples_;
  /// The last is the SQNR.
  std::vector<Metric> metrics_;
  Progress progress_;
  std::vector<Metric::Outputs> expected_;
  Tally baseline_;
};

/// By the loss of the metric that decides, and then by the SQNR.
bool is_worse(const Trial& a, const Trial& b);

/// All that rounds, as one part.
Part whole_of(Model& model, const std::string& name);

}  // namespace wrapq
