#pragma once

#include "wrapq/core/observer.h"

namespace wrapq {

/// "minmax": covers everything that it saw, at any granularity.
class WRAPQ_API MinMaxObserver : public Observer {
 public:
  explicit MinMaxObserver(const Spec& spec = {});

  void observe(const Tensor& x) override;
  Range range(const Spec& spec) const override;
  TensorMap state() const override;
  void merge(const TensorMap& state) override;
  void reset() override;

  /// Makes each slice's range reach that of `range`.
  void widen(const Range& range);

 private:
  Spec spec_;
  Range seen_;
};

}  // namespace wrapq
