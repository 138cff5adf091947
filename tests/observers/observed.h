#pragma once

#include <ATen/ATen.h>

#include "wrapq/core/observer.h"

namespace wrapq {

inline Range observed_range(const Spec& spec, const std::vector<Tensor>& batches) {
  const auto observer = make_observer(spec);
  for (const auto& batch : batches) observer->observe(batch);
  return observer->range(spec);
}

inline std::pair<float, float> bounds_of(const Range& range) {
  return {range.low.item<float>(), range.high.item<float>()};
}

inline Tensor laplace_sample(at::IntArrayRef shape) {
  return at::empty(shape).exponential_() * at::randn(shape).sign();
}

}  // namespace wrapq
