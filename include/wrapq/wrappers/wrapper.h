#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "wrapq/core/model.h"

namespace wrapq {

/// A module whose tensors can be quantized. Until it is converted it is the float module.
class WRAPQ_API Wrapper : public torch::nn::Module {
 public:
  explicit Wrapper(std::string name) : torch::nn::Module(std::move(name)) {}
  Wrapper(const Wrapper&) = delete;
  Wrapper& operator=(const Wrapper&) = delete;
  ~Wrapper() override = default;

  /// This module's own sites, by their names within it.
  const std::vector<std::pair<std::string, Site*>>& sites() const { return sites_; }
  /// Gives up a site whose tensor has a quantizer elsewhere.
  void remove_site(const Site& site);
  /// Null unless this is a weighted layer.
  virtual Layer* layer() { return nullptr; }

  /// Makes `tensor` this module's own parameter `name`, for owners that swap parameters, as Python does.
  virtual void rebind(const std::string& name, const Tensor& tensor);

  std::shared_ptr<Preparation> preparation;

 protected:
  bool is_calibrating() const { return preparation && !preparation->converted; }
  void register_site(std::string name, Site& site);
  /// Registers the tensor in `slot`, if there is one, and lets `rebind` replace it.
  void register_slot(const std::string& name, Tensor& slot);

 private:
  std::vector<std::pair<std::string, Site*>> sites_;
  std::vector<std::pair<std::string, Tensor*>> slots_;
};

}  // namespace wrapq
