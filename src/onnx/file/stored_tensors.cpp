#include "onnx/file/stored_tensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/from_file.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <charconv>

#include "onnx/file/reader.h"
#include "wrapq/core/error.h"
#include "wrapq/core/files.h"

namespace wrapq::exporting {
namespace {

namespace fs = std::filesystem;
using onnx::TensorProto;

void check_dims(const TensorProto& tensor) {
  constexpr uint64_t kMostElements = uint64_t{1} << 48;
  uint64_t count = 1;
  for (const int64_t dim : tensor.dims()) {
    if (dim < 0 || c10::mul_overflows(count, static_cast<uint64_t>(std::max<int64_t>(dim, 1)), &count) ||
        count > kMostElements) {
      fail("the tensor '{}' has an impossible shape.", tensor.name());
    }
  }
}

Tensor owned_bytes(std::string&& text) {
  const auto owner = std::make_shared<std::string>(std::move(text));
  return at::from_blob(owner->data(), {std::ssize(*owner)}, [owner](void* /*data*/) {}, at::kByte);
}

/// The bytes of a list of numbers, of which each gives its lowest `width`.
template <class Numbers>
Tensor listed_bytes(const Numbers& numbers, size_t width) {
  std::string bytes;
  for (const auto& number : numbers) bytes.append(reinterpret_cast<const char*>(&number), width);
  return owned_bytes(std::move(bytes));
}

Tensor inline_bytes(TensorProto& tensor, size_t width) {
  if (tensor.has_raw_data()) return owned_bytes(std::move(*tensor.mutable_raw_data()));
  switch (tensor.data_type()) {
    case TensorProto::FLOAT:
      return listed_bytes(tensor.float_data(), width);
    case TensorProto::DOUBLE:
      return listed_bytes(tensor.double_data(), width);
    case TensorProto::INT64:
      return listed_bytes(tensor.int64_data(), width);
    case TensorProto::UINT32:
    case TensorProto::UINT64:
      return listed_bytes(tensor.uint64_data(), width);
    default:
      return listed_bytes(tensor.int32_data(), width);
  }
}

int64_t byte_count(const onnx::StringStringEntryProto& entry, const TensorProto& tensor) {
  const std::string& text = entry.value();
  int64_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc() || end != text.data() + text.size() || count < 0)
    fail("the {} of the tensor '{}' is '{}', which is no count of bytes.", entry.key(), tensor.name(), text);
  return count;
}

}  // namespace

const Tensor& StoredTensors::mapped(const std::string& location) {
  if (mapped_.contains(location)) return mapped_[location];
  if (files.front().empty()) fail("a tensor in an attribute cannot have external data here.");
  const fs::path file = file_beside(fs::absolute(files.front()), location);
  const auto size = static_cast<int64_t>(regular_file_size(file));
  refuse_lfs_pointer(file);
  files.push_back(file);
  return mapped_[location] = size == 0 ? at::empty({0}, at::kByte)
                                       : at::from_file(file.string(), /*shared=*/false, size, at::kByte);
}

Tensor StoredTensors::external_bytes(const TensorProto& tensor, std::optional<int64_t> usual_length) {
  std::string location;
  int64_t offset = 0;
  for (const auto& entry : tensor.external_data()) {
    if (entry.key() == "location") location = entry.value();
    if (entry.key() == "offset") offset = byte_count(entry, tensor);
    if (entry.key() == "length") usual_length = byte_count(entry, tensor);
  }
  const Tensor& file = mapped(location);
  const int64_t length = usual_length.value_or(file.numel() - offset);
  if (offset > file.numel() || length > file.numel() - offset) {
    fail("'{}' has {} bytes, and ends before the tensor '{}' does. Download it again.", location,
         file.numel(), tensor.name());
  }
  return file.narrow(0, offset, length);
}

void StoredTensors::embed(TensorProto& tensor) {
  if (tensor.data_location() != TensorProto::EXTERNAL) return;
  const Tensor bytes = external_bytes(tensor, {});
  tensor.mutable_raw_data()->assign(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  tensor.clear_external_data();
  tensor.clear_data_location();
}

std::optional<Constant> StoredTensors::take(TensorProto& tensor) {
  const auto dtype = element_type(tensor.data_type());
  if (!dtype) {
    embed(tensor);
    return {};
  }
  check_dims(tensor);
  Constant constant{static_cast<DataType>(tensor.data_type()), {tensor.dims().begin(), tensor.dims().end()}};
  const size_t width = c10::elementSize(*dtype);
  Tensor bytes = tensor.data_location() == TensorProto::EXTERNAL ? external_bytes(tensor, raw_size(constant))
                                                                 : inline_bytes(tensor, width);
  if (bytes.numel() != raw_size(constant)) {
    fail("the tensor '{}' has {} bytes, and its shape needs {}.", tensor.name(), bytes.numel(),
         raw_size(constant));
  }
  if (is_nibble(constant.type)) {
    constant.load = [bytes, dtype, dims = constant.dims] {
      return unpack_codes(bytes, 4, *dtype == at::kChar, dims);
    };
    return constant;
  }
  if (reinterpret_cast<uintptr_t>(bytes.const_data_ptr()) % width != 0) bytes = bytes.clone();
  const Tensor values =
      bytes.numel() == 0 ? at::empty(constant.dims, *dtype) : bytes.view(*dtype).view(constant.dims);
  constant.load = [values] { return Tensor(values); };
  return constant;
}

}  // namespace wrapq::exporting
