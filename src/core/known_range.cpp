#include "core/known_range.h"

#include <utility>

#include "wrapq/core/layer.h"

namespace wrapq {
namespace {

thread_local KnownRange* current_known_range = nullptr;

}  // namespace

KnownRange::KnownRange(const Tensor& x) : x_(x), outer_(std::exchange(current_known_range, this)) {}

KnownRange::~KnownRange() { current_known_range = outer_; }

void KnownRange::keep(Range range) {
  range_ = std::move(range);
  version_ = version_of(x_);
}

Tensor KnownRange::peak() {
  if (!range_.high.defined()) keep(min_max(x_));
  return range_.high.dim() == 0 ? range_.high : range_.high.max();
}

Range KnownRange::of_slices(const Tensor& x, const Spec& spec) {
  const KnownRange* known = current_known_range;
  const bool is_whole = known != nullptr && known->range_.high.defined() && known->range_.high.dim() == 0;
  // A subclass of an observer may have written to the tensor, which only its version would tell.
  const bool is_known =
      is_whole && known->x_.is_same(x) && !x.is_inference() && known->version_ == version_of(x);
  if (is_known && spec.granularity == Granularity::tensor) return known->range_;
  return shared(x, slice_range(x.detach(), spec));
}

Range KnownRange::shared(const Tensor& x, Range range) {
  KnownRange* known = current_known_range;
  if (known != nullptr && known->x_.is_same(x) && !known->range_.high.defined()) known->keep(range);
  return range;
}

}  // namespace wrapq
