#include "onnx/constants.h"

#include <c10/util/accumulate.h>

#include <map>

namespace wrapq::exporting {

using onnx::TensorProto;

std::optional<at::ScalarType> element_type(int32_t type) {
  static const std::map<int32_t, at::ScalarType> types = {{TensorProto::FLOAT, at::kFloat},
                                                          {TensorProto::DOUBLE, at::kDouble},
                                                          {TensorProto::FLOAT16, at::kHalf},
                                                          {TensorProto::BFLOAT16, at::kBFloat16},
                                                          {TensorProto::BOOL, at::kBool},
                                                          {TensorProto::INT4, at::kChar},
                                                          {TensorProto::UINT4, at::kByte},
                                                          {TensorProto::FLOAT4E2M1, at::kByte},
                                                          {TensorProto::INT8, at::kChar},
                                                          {TensorProto::UINT8, at::kByte},
                                                          {TensorProto::INT16, at::kShort},
                                                          {TensorProto::UINT16, at::kUInt16},
                                                          {TensorProto::INT32, at::kInt},
                                                          {TensorProto::UINT32, at::kUInt32},
                                                          {TensorProto::INT64, at::kLong},
                                                          {TensorProto::UINT64, at::kUInt64},
                                                          {TensorProto::FLOAT8E4M3FN, at::kFloat8_e4m3fn},
                                                          {TensorProto::FLOAT8E5M2, at::kFloat8_e5m2}};
  const auto found = types.find(type);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

int64_t raw_size(const Constant& constant) {
  const int64_t count = c10::multiply_integers(constant.dims);
  if (is_nibble(constant.type)) return (count + 1) / 2;
  return count * static_cast<int64_t>(c10::elementSize(element_type(constant.type).value()));
}

Tensor raw_bytes(const Constant& constant) {
  auto values = constant.load().to(at::kCPU, element_type(constant.type).value()).contiguous();
  if (is_nibble(constant.type)) values = pack_codes(values, 4);
  TORCH_INTERNAL_ASSERT(static_cast<int64_t>(values.nbytes()) == raw_size(constant));
  return values.as_strided({values.numel()}, {1}).view(at::kByte);
}

TensorProto tensor_header(const Name& name, const Constant& constant) {
  TensorProto tensor;
  tensor.set_name(name);
  tensor.set_data_type(constant.type);
  for (const int64_t dim : constant.dims) tensor.add_dims(dim);
  return tensor;
}

TensorProto whole_tensor(const Name& name, const Constant& constant) {
  TensorProto tensor = tensor_header(name, constant);
  const Tensor bytes = raw_bytes(constant);
  tensor.mutable_raw_data()->assign(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  return tensor;
}

}  // namespace wrapq::exporting
