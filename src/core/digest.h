#pragma once

#include <c10/util/hash.h>

#include <string>
#include <string_view>

#include "wrapq/core/model.h"

namespace wrapq {

/// Tells apart things that differ by accident. It is no defence against someone who wants them to collide.
class Digest {
 public:
  void add(std::string_view bytes) {
    value_ = c10::hash_combine(value_, std::hash<std::string_view>()(bytes));
  }

  void add(const Tensor& tensor) {
    if (!tensor.defined()) return;
    const Tensor plain = tensor.cpu().contiguous();
    add(c10::str(plain.sizes(), plain.dtype()));
    add(std::string_view(static_cast<const char*>(plain.const_data_ptr()), plain.nbytes()));
  }

  void add(const std::vector<Batch>& batches) {
    for (const Batch& batch : batches) {
      for (const Tensor& tensor : batch.args) add(tensor);
      for (const auto& [name, tensor] : batch.kwargs) {
        add(name);
        add(tensor);
      }
    }
  }

  int64_t value() const { return static_cast<int64_t>(value_); }

 private:
  size_t value_ = 0;
};

}  // namespace wrapq
