#pragma once

#include "wrapq/core/spec.h"

namespace wrapq {

/// A tensor's extremes, which a quantizer finds to check them. While this lives, an observer on the same
/// thread gets them without reading the tensor again.
class KnownRange {
 public:
  /// `x` is detached, and outlives this.
  explicit KnownRange(const Tensor& x);
  KnownRange(const KnownRange&) = delete;
  KnownRange& operator=(const KnownRange&) = delete;
  ~KnownRange();

  const Range& range() const { return range_; }

  /// As `slice_range`, for a spec whose granularity is set.
  static Range of_slices(const Tensor& x, const Spec& spec);

 private:
  const Tensor& x_;
  int64_t version_;
  Range range_;
  const KnownRange* outer_;
};

}  // namespace wrapq
