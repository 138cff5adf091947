#pragma once

#include <vector>

#include "wrapq/core/pipeline.h"
#include "wrapq/core/step.h"

namespace wrapq {

/// Runs a recipe's steps on a model.
class Fitting {
 public:
  /// If `shared`, every process has these same batches and takes its part of them.
  Fitting(Model& model, const std::vector<Batch>& batches, bool shared, Peers& peers, at::Device device,
          const Progress& progress);

  /// Everything that comes before the ranges. `journal` is as `CalibrateOptions::resume`.
  void run(const std::optional<std::filesystem::path>& journal, int64_t data_digest);
  /// Whether `run` has also shown the quantizers all of the batches.
  bool has_observed() const { return observes_; }
  /// What comes after the ranges.
  void tune();

 private:
  /// Returns how many it added to the fitted ones.
  size_t add_written_samples();
  bool needs_two_streams() const;
  int64_t journal_key(int64_t data_digest) const;
  void end_steps();
  void condition(GroupFit& fit) const;
  void fit_group(GroupFit& fit, bool two_streams) const;

  ModelFit fit_;
  std::vector<std::shared_ptr<Step>> steps_;
  const Progress& progress_;
  StepLimits limits_;
  bool by_rows_ = false;
  bool observes_ = false;
};

/// Every `size`-th of `items` from `rank` on.
template <class Item>
std::vector<Item> share_of(const std::vector<Item>& items, const Peers& peers) {
  std::vector<Item> share;
  for (int64_t i = peers.rank(); i < std::ssize(items); i += peers.size()) share.push_back(items[i]);
  return share;
}

}  // namespace wrapq
