#include "wrapq/core/observer.h"

#include "wrapq/core/registry.h"

namespace wrapq {
namespace {

Registry<ObserverFactory>& observer_registry() {
  // Never destroyed: a factory may hold objects of an interpreter that has already stopped.
  static auto* registry = new Registry<ObserverFactory>("observer");
  return *registry;
}

}  // namespace

TensorMap Observer::state() const {
  fail("this observer has no state(), which sharing a calibration needs.");
}

void Observer::merge(const TensorMap& /*state*/) {
  fail("this observer has no merge(), which sharing a calibration needs.");
}

void Observer::reset() { fail("this observer has no reset()."); }

bool register_observer(const std::string& name, ObserverFactory factory) {
  observer_registry().add(name, std::move(factory));
  return true;
}

std::shared_ptr<Observer> make_observer(const Spec& spec) {
  return observer_registry().find(spec.observer)(spec);
}

}  // namespace wrapq
