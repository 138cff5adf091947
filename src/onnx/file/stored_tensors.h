#pragma once

#include <filesystem>
#include <map>

#include "onnx/constants.h"

namespace wrapq::exporting {

/// Turns the tensors of one model's file into constants, wherever their values are kept.
class StoredTensors {
 public:
  explicit StoredTensors(std::filesystem::path model) : files{std::move(model)} {}

  /// Takes the values out of `tensor`. If torch has no such type, leaves them in it, or brings them there.
  std::optional<Constant> take(onnx::TensorProto& tensor);
  /// Brings external values into the tensor itself.
  void embed(onnx::TensorProto& tensor);

  /// The model's, and those of the external data read so far.
  std::vector<std::filesystem::path> files;

 private:
  Tensor external_bytes(const onnx::TensorProto& tensor, std::optional<int64_t> usual_length);
  const Tensor& mapped(const std::string& location);

  std::map<std::string, Tensor> mapped_;
};

}  // namespace wrapq::exporting
