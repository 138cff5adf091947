#pragma once

#include "wrapq/core/spec.h"

namespace wrapq {

/// A tensor's extremes, which both a quantizer's check and its observer need. While this lives, the first
/// of them on this thread to read the tensor spares the other a pass.
class KnownRange {
 public:
  /// `x` is detached, and outlives this.
  explicit KnownRange(const Tensor& x);
  KnownRange(const KnownRange&) = delete;
  KnownRange& operator=(const KnownRange&) = delete;
  ~KnownRange();

  /// The greatest value, or NaN if there is one.
  Tensor peak();

  /// As `slice_range`, for a spec whose granularity is set.
  static Range of_slices(const Tensor& x, const Spec& spec);
  /// Offers the extremes of `x` or of its slices, and returns them.
  static Range shared(const Tensor& x, Range range);

 private:
  void keep(Range range);

  const Tensor& x_;
  int64_t version_ = 0;
  Range range_;
  KnownRange* outer_;
};

}  // namespace wrapq
