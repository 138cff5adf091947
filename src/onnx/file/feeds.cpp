#include "onnx/file/feeds.h"

#include <fmt/ranges.h>

#include <cmath>

#include "core/names.h"
#include "onnx/constants.h"

namespace wrapq::exporting {
namespace {

void check_shape(const OnnxValue& input, const Tensor& given) {
  if (!input.shape) return;
  bool fits = given.dim() == std::ssize(*input.shape);
  std::vector<std::string> shown;
  for (const auto& dim : *input.shape) {
    const auto* size = std::get_if<int64_t>(&dim);
    fits = fits && (size == nullptr || *size == given.size(std::ssize(shown)));
    shown.push_back(size != nullptr ? std::to_string(*size) : std::get<std::string>(dim));
    if (shown.back().empty()) shown.back() = "?";
  }
  if (fits) return;
  fail("the input '{}' has the shape [{}], and the model takes [{}].", input.name,
       fmt::join(given.sizes(), ", "), fmt::join(shown, ", "));
}

Tensor converted(const OnnxValue& input, const Tensor& given) {
  if (!input.dtype) fail("the input '{}' is no tensor of numbers, and only those can be given.", input.name);
  const Tensor plain = given.detach().cpu();
  Tensor result = plain.to(*input.dtype).contiguous();
  const bool may_lose = !at::isFloatingType(*input.dtype) && plain.scalar_type() != *input.dtype;
  if (may_lose && !result.to(plain.scalar_type()).equal(plain)) {
    fail("the input '{}' is {}, with values that the model's {} cannot hold.", input.name,
         c10::toString(plain.scalar_type()), c10::toString(*input.dtype));
  }
  return result;
}

}  // namespace

OnnxValue describe(const onnx::ValueInfoProto& value) {
  const auto& type = value.type().tensor_type();
  OnnxValue result{value.name(), element_type(type.elem_type())};
  if (!type.has_shape()) return result;
  auto& shape = result.shape.emplace();
  for (const auto& dim : type.shape().dim()) {
    // Some exporters write -1 for a dynamic size.
    if (dim.has_dim_value() && dim.dim_value() >= 0) {
      shape.emplace_back(dim.dim_value());
    } else {
      shape.emplace_back(dim.dim_param());
    }
  }
  return result;
}

TensorMap feeds_for(const std::vector<OnnxValue>& inputs, const Batch& batch) {
  if (batch.args.size() > inputs.size())
    fail("the batch has {} tensors, and the model {} inputs. Give them by name.", batch.args.size(),
         inputs.size());
  TensorMap feeds;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const OnnxValue& input = inputs[i];
    if (i >= batch.args.size() && !batch.kwargs.contains(input.name)) {
      std::vector<std::string> keys;
      for (const auto& entry : batch.kwargs) keys.push_back(entry.first);
      fail("the model's input '{}' is missing from the batch{}.", input.name,
           keys.empty() ? "" : ", which has " + some_names(keys));
    }
    const Tensor& given = i < batch.args.size() ? batch.args[i] : batch.kwargs.at(input.name);
    check_shape(input, given);
    feeds[input.name] = converted(input, given);
  }
  return feeds;
}

void require_usable(const TensorMap& feeds) {
  for (const auto& [name, values] : feeds) {
    if (!values.is_floating_point() || values.numel() == 0) continue;
    const auto peak = values.max().item<double>();
    if (peak < INFINITY) continue;
    fail("{} in the input '{}', and ranges need finite values. Drop that data.",
         std::isnan(peak) ? "NaN" : "infinity", name);
  }
}

}  // namespace wrapq::exporting
