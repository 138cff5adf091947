#pragma once

#include <functional>
#include <optional>

#include "onnx/nodes.h"
#include "wrapq/core/ops.h"

namespace wrapq::exporting {

/// Smaller constants stay in the model and in the subgraph that reads them, where shape inference can.
inline constexpr int64_t kLeastLargeBytes = 1024;

/// An initializer whose values are made only when they are needed.
struct Constant {
  DataType type;
  Ints dims;
  /// Gives one value an element, in any layout. The writer converts them to `type`.
  std::function<Tensor()> load;
};

inline bool is_nibble(DataType type) {
  return type == onnx::TensorProto::INT4 || type == onnx::TensorProto::UINT4 ||
         type == onnx::TensorProto::FLOAT4E2M1;
}

/// The type in which torch holds one element, if it has one.
std::optional<at::ScalarType> element_type(int32_t type);

int64_t raw_size(const Constant& constant);
/// The values as ONNX stores them: 1-D uint8.
Tensor raw_bytes(const Constant& constant);
/// An initializer without its values.
onnx::TensorProto tensor_header(const Name& name, const Constant& constant);
onnx::TensorProto whole_tensor(const Name& name, const Constant& constant);

}  // namespace wrapq::exporting
