#include "onnx/trace/call.h"

#include "wrapq/core/error.h"

namespace wrapq::exporting {

const c10::IValue& Call::operator[](std::string_view name) const {
  static const c10::IValue none;
  const auto index = schema.argumentIndexWithName(name);
  return index ? arguments.at(*index) : none;
}

bool Call::has(std::string_view name) const {
  const auto& argument = (*this)[name];
  return argument.isTensor() ? argument.toTensor().defined() : !argument.isNone();
}

int64_t Call::axis(int64_t rank) const { return c10::maybe_wrap_dim((*this)["dim"].toInt(), rank); }

Name Call::value(const c10::IValue& tensor) const { return value(tensor, tensor.toTensor().scalar_type()); }

Name Call::value(const c10::IValue& argument, at::ScalarType type) const {
  return argument.isTensor() ? values.name_of(argument.toTensor(), type)
                             : graph.scalar(argument.toScalar(), type);
}

void Call::refuse(std::string_view with) const {
  fail("export_onnx: {} has no ONNX translation with {}. Write that part of the forward with other ops.",
       schema.name(), with);
}

}  // namespace wrapq::exporting
