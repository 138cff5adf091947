#include "onnx/trace/values.h"

#include <fmt/ranges.h>

#include "wrapq/core/error.h"

namespace wrapq::exporting {
namespace {

const c10::StorageImpl* memory_of(const Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

}  // namespace

void Values::bind(const Tensor& tensor, Name name) {
  const auto memory =
      memories_.try_emplace(memory_of(tensor), Memory{tensor.storage().getWeakStorageImpl()}).first;
  bindings_.insert_or_assign(
      tensor.unsafeGetTensorImpl(),
      Binding{decltype(Binding::tensor)(tensor.getIntrusivePtr()), std::move(name), memory->second.writes});
}

bool Values::is_traced(const Tensor& tensor) const { return memories_.contains(memory_of(tensor)); }

Name Values::name_of(const Tensor& tensor, at::ScalarType type) {
  if (!is_traced(tensor)) {
    return tensor.dim() == 0 ? graph_.scalar(tensor.item(), type)
                             : capture(tensor, type, graph_.scope + "/constant");
  }
  const auto binding = bindings_.find(tensor.unsafeGetTensorImpl());
  if (binding == bindings_.end() || binding->second.writes_seen != memories_.at(memory_of(tensor)).writes) {
    fail(
        "export_onnx: the model reads a tensor that was changed in place through another view, or taken from "
        "`.data`, and ONNX has no shared memory. Use ops that return a new tensor.");
  }
  const auto& name = binding->second.name;
  return data_type(tensor.scalar_type()) == data_type(type) ? name : graph_.cast(name, data_type(type));
}

Name Values::capture(const Tensor& tensor, at::ScalarType type, const std::string& stem) {
  const auto view = fmt::format("{} {} {} {} {}", tensor.const_data_ptr(),
                                c10::toString(tensor.scalar_type()), fmt::join(tensor.sizes(), ","),
                                fmt::join(tensor.strides(), ","), static_cast<int>(data_type(type)));
  const auto [captured, is_new] = captured_views_.try_emplace(view);
  if (is_new) {
    captured->second = graph_.constant(graph_.fresh(stem), tensor.detach(), data_type(type));
    captured_memories_.insert(memory_of(tensor));
  }
  return captured->second;
}

void Values::overwrite(const Tensor& tensor) {
  if (is_traced(tensor)) ++memories_.at(memory_of(tensor)).writes;
}

bool Values::is_captured(const Tensor& tensor) const {
  return captured_memories_.contains(memory_of(tensor));
}

}  // namespace wrapq::exporting
