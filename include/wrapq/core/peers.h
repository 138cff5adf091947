#pragma once

#include <cstdint>
#include <vector>

#include "wrapq/core/observer.h"

namespace wrapq {

/// The processes that share one calibration. All must make the same calls. This one is alone.
class WRAPQ_API Peers {
 public:
  virtual ~Peers() = default;

  virtual int64_t rank() const { return 0; }
  virtual int64_t size() const { return 1; }
  /// Every process's tensors, by rank. Their names and shapes may differ.
  virtual std::vector<TensorMap> gather(const TensorMap& own) { return {own}; }
  /// The sum of every process's tensor.
  virtual Tensor sum(const Tensor& own) { return own; }
};

}  // namespace wrapq
