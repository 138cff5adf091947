#pragma once

#include <algorithm>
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
    cost_ = cost_of(best_, note_.error_before) / kLeastGain;
  }

  /// Returns whether it is the best so far.
  bool offer(const Conditioning& candidate, const std::string& detail) {
    if (fit_.group().layers.front()->target->keeps_architecture && fit_.added_work(candidate) > 0)
      return false;
    const double error = fit_.error(candidate);
    if (!(cost_of(candidate, error) < cost_)) return false;
    cost_ = cost_of(candidate, error);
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
  /// A decoder waits for its weights. Any other model waits for its operations, and beside an integer kernel
  /// those in float are dear, so they must remove an error that is large in itself, or nearly all of a small
  /// one.
  double cost_of(const Conditioning& candidate, double error) const {
    constexpr double kErrorWorthDoubleWork = 5e-3;
    constexpr double kCostBesideIntegers = 10;
    const double price = fit_.price(candidate);
    if (fit_.model().is_sequential() || !fit_.group().layers.front()->has_integer_operands())
      return error * price;
    const double added = fit_.added_work(candidate);
    return std::min(error * price + kErrorWorthDoubleWork * added,
                    error * price_of(kCostBesideIntegers * added));
  }

  GroupFit& fit_;
  Conditioning best_;
  StepNote note_;
  double cost_ = 0;
};

}  // namespace wrapq
