#pragma once

#include <filesystem>
#include <string>

#include "wrapq/core/observer.h"

namespace wrapq {

/// The tensors of a Hugging Face folder's safetensors files, sharded or not, mapped and not read.
WRAPQ_API TensorMap read_pretrained_weights(const std::filesystem::path& folder);

/// The weights under one module's name.
class WRAPQ_API Weights {
 public:
  explicit Weights(const TensorMap& tensors, std::string prefix = "")
      : tensors_(&tensors), prefix_(std::move(prefix)) {}

  /// The weights of a child.
  Weights operator[](const std::string& child) const { return Weights(*tensors_, path(child)); }
  bool has(const std::string& name) const { return tensors_->contains(path(name)); }
  /// Throws unless the tensor is there, with this shape and a float type.
  Tensor get(const std::string& name, at::IntArrayRef shape) const;

 private:
  std::string path(const std::string& name) const { return prefix_.empty() ? name : prefix_ + "." + name; }

  const TensorMap* tensors_;
  std::string prefix_;
};

}  // namespace wrapq
