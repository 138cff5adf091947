#include "core/known_range.h"

#include <utility>

#include "wrapq/core/layer.h"

namespace wrapq {
namespace {

thread_local const KnownRange* current_known_range = nullptr;

}  // namespace

KnownRange::KnownRange(const Tensor& x)
    : x_(x), version_(version_of(x)), range_(min_max(x)), outer_(std::exchange(current_known_range, this)) {}

KnownRange::~KnownRange() { current_known_range = outer_; }

Range KnownRange::of_slices(const Tensor& x, const Spec& spec) {
  const KnownRange* known = current_known_range;
  // A subclass of an observer may have written to the tensor, which only its version would tell.
  const bool is_known =
      known != nullptr && known->x_.is_same(x) && !x.is_inference() && known->version_ == version_of(x);
  return is_known && spec.granularity == Granularity::tensor ? known->range_ : slice_range(x.detach(), spec);
}

}  // namespace wrapq
