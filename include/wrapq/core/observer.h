#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "wrapq/core/spec.h"

namespace wrapq {

using TensorMap = std::map<std::string, Tensor>;

/// Watches the tensors that pass one quantizer, and chooses the range to cover.
///
/// A subclass needs only `observe` and `range`. Its state is needed to share calibration between processes.
class WRAPQ_API Observer {
 public:
  virtual ~Observer() = default;

  /// Takes one tensor, without its padding. On a GPU it should not wait for the device.
  virtual void observe(const Tensor& x) = 0;
  /// The range to cover with `spec`, shaped as `slice_range` gives it.
  virtual Range range(const Spec& spec) const = 0;

  /// A copy of all that was learned. Merging it into a new observer restores it.
  virtual TensorMap state() const;
  /// Adds what another observer of this kind has learned.
  virtual void merge(const TensorMap& state);
  virtual void reset();
};

/// Makes an observer for a tensor rounded by `spec`, whose granularity and `observer_options` it must honour.
using ObserverFactory = std::function<std::shared_ptr<Observer>(const Spec& spec)>;

/// Lets `Spec::observer` name an observer of the user's. Returns true, to initialize a static.
WRAPQ_API bool register_observer(const std::string& name, ObserverFactory factory);
WRAPQ_API std::shared_ptr<Observer> make_observer(const Spec& spec);

}  // namespace wrapq
