#include "wrapq/core/site.h"

#include <utility>

#include "wrapq/core/interruption.h"

namespace wrapq {
namespace {

thread_local Tap* current_tap = nullptr;
thread_local PaddingScope* current_padding = nullptr;

}  // namespace

Tensor Site::pass(const Tensor& x) const {
  InterruptionScope::poll();
  return current_tap != nullptr ? current_tap->visit(*this, x) : quantize(x);
}

Tensor Site::quantize(const Tensor& x) const {
  if (rounds()) return (*quantizer)(x);
  if (!observes() || is_constant()) return x;
  const Tensor real = PaddingScope::strip(x, token_axis);
  quantizer->observe(clip ? real.detach().clamp(clip->first, clip->second) : real);
  return x;
}

Tap::Tap() : outer_(std::exchange(current_tap, this)) {}

Tap::~Tap() { current_tap = outer_; }

Tap* Tap::current() { return current_tap; }

PaddingScope::PaddingScope(Tensor real)
    : real_(std::move(real)), outer_(std::exchange(current_padding, this)) {}

PaddingScope::~PaddingScope() { current_padding = outer_; }

Tensor PaddingScope::strip(const Tensor& x, int64_t token_axis) {
  PaddingScope* scope = current_padding;
  // A matrix is pooled already, though its width may equal the padded length.
  if (scope == nullptr || !scope->real_.defined() || x.dim() < 3 || x.dim() <= token_axis) return x;
  if (x.size(0) != scope->real_.size(0) || x.size(token_axis) != scope->real_.size(1)) return x;
  if (!scope->indices_.defined()) scope->indices_ = scope->real_.flatten().nonzero().flatten().to(x.device());
  if (scope->indices_.numel() == scope->real_.numel()) return x;
  const Tensor tokens = x.detach().movedim(token_axis, 1).flatten(0, 1);
  return tokens.index_select(0, scope->indices_).unsqueeze(0).movedim(1, token_axis);
}

}  // namespace wrapq
