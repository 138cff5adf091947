#pragma once

#include <unordered_map>
#include <unordered_set>

#include "onnx/graph.h"

namespace wrapq::exporting {

/// Knows which value of the graph each tensor is. It keeps no activation alive.
class Values {
 public:
  explicit Values(Graph& graph) : graph_(graph) {}

  void bind(const Tensor& tensor, Name name);
  /// Whether `tensor` holds memory that the graph computes. Any other tensor is a constant.
  bool is_traced(const Tensor& tensor) const;
  /// The value of `tensor`, converted to `type`.
  Name name_of(const Tensor& tensor, at::ScalarType type);
  /// Makes `tensor` a constant, named after `stem` if it is not one yet.
  Name capture(const Tensor& tensor, at::ScalarType type, const std::string& stem);
  /// Notes that an op wrote to `tensor`, which leaves every other view of its memory out of date.
  void overwrite(const Tensor& tensor);
  bool is_captured(const Tensor& tensor) const;

 private:
  // A weak reference keeps the address from being reused, and lets the data go.
  struct Binding {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    Name name;
    int writes_seen;
  };
  struct Memory {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int writes = 0;
  };

  Graph& graph_;
  std::unordered_map<const c10::TensorImpl*, Binding> bindings_;
  std::unordered_map<const c10::StorageImpl*, Memory> memories_;
  std::unordered_map<std::string, Name> captured_views_;
  std::unordered_set<const c10::StorageImpl*> captured_memories_;
};

}  // namespace wrapq::exporting
