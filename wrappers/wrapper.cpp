#include "wrapq/wrappers/wrapper.h"

#include "wrapq/core/error.h"

namespace wrapq {

void Wrapper::register_site(std::string name, Site& site) { sites_.emplace_back(std::move(name), &site); }

void Wrapper::remove_site(const Site& site) {
  std::erase_if(sites_, [&](const auto& entry) { return entry.second == &site; });
}

void Wrapper::register_slot(const std::string& name, Tensor& slot) {
  if (!slot.defined()) return;
  parameters_.insert(name, slot);
  slots_.emplace_back(name, &slot);
}

void Wrapper::rebind(const std::string& name, const Tensor& tensor) {
  for (const auto& [known, slot] : slots_) {
    if (known != name) continue;
    if (slot->is_same(tensor)) return;
    if (!tensor.defined() || tensor.sizes() != slot->sizes()) {
      fail("the new '{}' of a {} must have the shape of the old one.", name, this->name());
    }
    parameters_[name] = *slot = tensor;
    return;
  }
  fail("a {} has no parameter '{}'.", this->name(), name);
}

}  // namespace wrapq
