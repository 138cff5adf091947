#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "wrapq/core/group_fit.h"

namespace wrapq {

/// The whole model as steps see it.
struct WRAPQ_API ModelFit {
  /// The squared error of the model's first output on samples that are not fitted, as a fraction of its
  /// energy, when the sites that `chosen` accepts are rounded plainly, each on its own range.
  double error(const std::function<bool(const Site&)>& chosen);
  /// Records a decision, in place of the same step's earlier one on the same place.
  void note(StepNote note);

  Model& model;
  Peers& peers;
  /// This process's share of the samples.
  std::vector<Batch> fitted;
  std::vector<Batch> held_out;
  /// The float outputs for `held_out`, once known. No step changes them.
  std::vector<Tensor> expected;
  /// Where steps compute.
  at::Device device = at::kCPU;
};

/// An algorithm that changes how a model is rounded, and leaves its float function as it was.
class WRAPQ_API Step {
 public:
  /// Steps run by phase, and within one in the recipe's order.
  enum class Phase : std::uint8_t { conditioning, rounding, correction };

  virtual ~Step() = default;

  virtual Phase phase() const { return Phase::correction; }
  /// Before any group.
  virtual void begin(ModelFit& /*fit*/) {}
  /// After every step's `begin`, which a resumed run skips. It runs this again, so this changes nothing.
  virtual void survey(ModelFit& /*fit*/, const Progress& /*progress*/) {}
  /// For each group, in the order in which the model runs them.
  virtual void on_group(GroupFit& /*fit*/) {}
  /// After all groups, and before ranges are set. A resumed run skips finished groups, so a step keeps what
  /// it needs here in its notes.
  virtual void end(ModelFit& /*fit*/) {}
  /// After ranges are set.
  virtual void tune(ModelFit& /*fit*/, const Progress& /*progress*/) {}
};

using StepFactory = std::function<std::shared_ptr<Step>()>;

/// Lets `Recipe::steps` name a step of the user's. Returns true, to initialize a static.
WRAPQ_API bool register_step(const std::string& name, StepFactory factory);
WRAPQ_API std::shared_ptr<Step> make_step(const std::string& name);

}  // namespace wrapq
