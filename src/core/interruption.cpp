#include "wrapq/core/interruption.h"

#include <utility>

namespace wrapq {
namespace {

thread_local InterruptionScope* current_interruption = nullptr;

}  // namespace

InterruptionScope::InterruptionScope(std::function<void()> check)
    : check_(std::move(check)), outer_(std::exchange(current_interruption, this)) {}

InterruptionScope::~InterruptionScope() { current_interruption = outer_; }

void InterruptionScope::poll() {
  constexpr std::chrono::milliseconds kPeriod{100};
  InterruptionScope* scope = current_interruption;
  if (scope == nullptr) return;
  const auto now = std::chrono::steady_clock::now();
  if (now < scope->next_check_) return;
  // The first poll only starts the clock, so a short call never pays for a check.
  const auto earlier = std::exchange(scope->next_check_, now + kPeriod);
  if (earlier != decltype(earlier)()) scope->check_();
}

}  // namespace wrapq
