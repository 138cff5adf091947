#pragma once

#include <chrono>
#include <functional>

#include "wrapq/kernels/api.h"

namespace wrapq {

/// While alive, has this thread's long work call `check` about ten times a second. It throws to stop the
/// work.
class WRAPQ_API InterruptionScope {
 public:
  explicit InterruptionScope(std::function<void()> check);
  InterruptionScope(const InterruptionScope&) = delete;
  InterruptionScope& operator=(const InterruptionScope&) = delete;
  ~InterruptionScope();

  /// For a loop to call wherever it may be stopped.
  static void poll();

 private:
  std::function<void()> check_;
  std::chrono::steady_clock::time_point next_check_;
  InterruptionScope* outer_;
};

}  // namespace wrapq
