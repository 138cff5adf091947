#pragma once

#include <string>
#include <utility>

#include "wrapq/core/step.h"

namespace wrapq {

/// A change must lower the error by this factor, or it may be chance.
inline constexpr double kLeastGain = 1.02;

/// Finds the conditioning with the least error for its price, among those that a step tries.
class ConditioningChoice {
 public:
  /// `without` is the group's conditioning less this step's part in it.
  ConditioningChoice(GroupFit& fit, std::string step, Conditioning without)
      : fit_(fit),
        best_(std::move(without)),
        note_{std::move(step), fit.group().name(), false, "no gain worth its cost"} {
    note_.error_before = note_.error_after = fit.error(best_);
    cost_ = note_.error_before * fit.price(best_) / kLeastGain;
  }

  /// Returns whether it is the best so far.
  bool offer(const Conditioning& candidate, const std::string& detail) {
    const double error = fit_.error(candidate);
    if (!(error * fit_.price(candidate) < cost_)) return false;
    cost_ = error * fit_.price(candidate);
    best_ = candidate;
    note_.applied = true;
    note_.detail = detail;
    note_.error_after = error;
    return true;
  }

  const Conditioning& best() const { return best_; }
  const StepNote& note() const { return note_; }

  void adopt() {
    fit_.conditioning = best_;
    fit_.note(note_);
  }

 private:
  GroupFit& fit_;
  Conditioning best_;
  StepNote note_;
  double cost_ = 0;
};

}  // namespace wrapq
