#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <map>
#include <string_view>

#include "onnx/trace/values.h"

namespace wrapq::exporting {

/// Whether the graph must hold for other sizes than those traced.
enum class Shapes : std::uint8_t { dynamic, fixed };

/// One op that ran, and the result of it that is to be translated.
struct Call {
  /// An argument by its place, or by its name in the schema. One that the overload lacks is None.
  const c10::IValue& operator[](size_t index) const { return arguments.at(index); }
  const c10::IValue& operator[](std::string_view name) const;
  bool has(std::string_view name) const;

  const Tensor& self() const { return arguments.front().toTensor(); }
  const Tensor& result() const { return results.at(result_index); }
  /// The argument "dim", counted from the start of `rank` axes.
  int64_t axis(int64_t rank) const;

  /// The value of a tensor in its own type.
  Name value(const c10::IValue& tensor) const;
  /// The value of a tensor or a number in `type`.
  Name value(const c10::IValue& argument, at::ScalarType type) const;
  /// The value of a tensor or a number in the result's type.
  Name operand(const c10::IValue& argument) const { return value(argument, result().scalar_type()); }
  /// The first argument in the result's type.
  Name input() const { return operand(arguments.front()); }
  Name number(const at::Scalar& number) const { return graph.scalar(number, result().scalar_type()); }

  Name add(const std::string& op, const std::vector<Name>& inputs,
           const std::vector<Attribute>& attributes = {}) const {
    return graph.add(op, inputs, attributes);
  }
  /// Throws: this op has no translation `with` these arguments.
  [[noreturn]] void refuse(std::string_view with) const;

  Graph& graph;
  Values& values;
  Shapes shapes;
  const c10::FunctionSchema& schema;
  const std::vector<c10::IValue>& arguments;
  const std::vector<Tensor>& results;
  size_t result_index;
};

/// Adds the nodes for a call's result and returns its value, or `kConstantResult`.
using Translator = std::function<Name(const Call&)>;
using Translators = std::map<std::string, Translator, std::less<>>;

/// For a result that does not depend on the inputs' values.
inline const Name kConstantResult;

// Keyed by the op's name without `aten::`. An op that works in place shares the entry of its plain form.
Translators elementwise_translators();
Translators shape_translators();
Translators layer_translators();
Translators attention_translators();

}  // namespace wrapq::exporting
