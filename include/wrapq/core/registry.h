#pragma once

#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "wrapq/core/error.h"

namespace wrapq {

/// Factories by name. Adding a name again replaces its factory.
template <class Factory>
class Registry {
 public:
  explicit Registry(std::string kind) : kind_(std::move(kind)) {}

  void add(const std::string& name, Factory factory) {
    const std::lock_guard lock(mutex_);
    factories_[name] = std::move(factory);
  }

  Factory find(const std::string& name) const {
    const std::lock_guard lock(mutex_);
    if (const auto found = factories_.find(name); found != factories_.end()) return found->second;
    std::vector<std::string> known;
    for (const auto& entry : factories_) known.push_back(entry.first);
    fail("there is no {} named '{}'. The nearest are {}.", kind_, name, nearest_names(name, known));
  }

 private:
  std::string kind_;
  mutable std::mutex mutex_;
  std::map<std::string, Factory> factories_;
};

}  // namespace wrapq
