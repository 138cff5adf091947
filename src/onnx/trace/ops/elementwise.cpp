#include <ATen/ops/result_type.h>

#include "onnx/trace/call.h"

namespace wrapq::exporting {
namespace {

Translator unary(const char* op) {
  return [op](const Call& call) { return call.add(op, {call.input()}); };
}

Translator binary(const char* op) {
  return [op](const Call& call) { return call.add(op, {call.input(), call.operand(call[1])}); };
}

Name times_alpha(const Call& call, const Name& x) {
  const auto alpha = call["alpha"].toScalar();
  return alpha.toDouble() == 1 ? x : call.add("Mul", {x, call.number(alpha)});
}

Translator additive(const char* op) {
  return [op](const Call& call) {
    return call.add(op, {call.input(), times_alpha(call, call.operand(call[1]))});
  };
}

Name reverse_subtract(const Call& call) {
  return call.add("Sub", {call.operand(call[1]), times_alpha(call, call.input())});
}

Name multiply(const Call& call) {
  return binary(call.result().scalar_type() == at::kBool ? "And" : "Mul")(call);
}

Name divide(const Call& call) {
  if (call.has("rounding_mode")) call.refuse("a rounding mode");
  return binary("Div")(call);
}

Translator comparison(const char* op) {
  return [op](const Call& call) {
    const auto type = call[1].isTensor() ? at::result_type(call.self(), call[1].toTensor())
                                         : at::result_type(call.self(), call[1].toScalar());
    if (call.result().scalar_type() != at::kBool) call.refuse("a result that is not bool");
    return call.add(op, {call.value(call[0], type), call.value(call[1], type)});
  };
}

Name not_equal(const Call& call) { return call.add("Not", {comparison("Equal")(call)}); }

Translator on_bool(Translator translator) {
  return [translator = std::move(translator)](const Call& call) {
    if (call.result().scalar_type() != at::kBool) call.refuse("a result that is not bool");
    return translator(call);
  };
}

Name choose(const Call& call) {
  if (!call.has("other")) call.refuse("only a condition");
  return call.add("Where", {call.value(call[0], at::kBool), call.operand(call[1]), call.operand(call[2])});
}

Name fill_masked(const Call& call) {
  return call.add("Where", {call.value(call["mask"], at::kBool), call.operand(call["value"]), call.input()});
}

Name clamp_between(const Call& call, const char* low, const char* high) {
  auto x = call.input();
  if (call[low].isScalar() && call[high].isScalar()) {
    return call.add("Clip", {x, call.operand(call[low]), call.operand(call[high])});
  }
  if (call.has(low)) x = call.add("Max", {x, call.operand(call[low])});
  if (call.has(high)) x = call.add("Min", {x, call.operand(call[high])});
  return x;
}

Name clamp_to_bounds(const Call& call) { return clamp_between(call, "min", "max"); }

Name silu(const Call& call) { return call.add("Mul", {call.input(), call.add("Sigmoid", {call.input()})}); }

Name gelu(const Call& call) {
  return call.add("Gelu", {call.input()}, {{"approximate", call["approximate"].toStringRef()}});
}

Name leaky_relu(const Call& call) {
  return call.add("LeakyRelu", {call.input()}, {{"alpha", call["negative_slope"].toScalar().toFloat()}});
}

/// The same values, at most in another type.
Name pass_on(const Call& call) { return call.values.is_traced(call.self()) ? call.input() : kConstantResult; }

Name dropout(const Call& call) {
  if (call["train"].toBool() && call["p"].toDouble() > 0) call.refuse("training on");
  return call.input();
}

/// One value in the shape of the first argument.
Name filled_like(const Call& call, const at::Scalar& value) {
  if (call.shapes == Shapes::fixed) return kConstantResult;
  return call.add("Expand", {call.number(value), call.add("Shape", {call.value(call[0])})});
}

}  // namespace

Translators elementwise_translators() {
  Translators table = {
      {"abs", unary("Abs")},
      {"cos", unary("Cos")},
      {"erf", unary("Erf")},
      {"exp", unary("Exp")},
      {"log", unary("Log")},
      {"neg", unary("Neg")},
      {"reciprocal", unary("Reciprocal")},
      {"sin", unary("Sin")},
      {"sqrt", unary("Sqrt")},
      {"rsqrt", [](const Call& call) { return call.add("Reciprocal", {unary("Sqrt")(call)}); }},
      {"square", [](const Call& call) { return call.add("Mul", {call.input(), call.input()}); }},

      {"gelu", gelu},
      {"hardsigmoid",
       [](const Call& call) { return call.add("HardSigmoid", {call.input()}, {{"alpha", 1.F / 6}}); }},
      {"hardswish", unary("HardSwish")},
      {"hardtanh", [](const Call& call) { return clamp_between(call, "min_val", "max_val"); }},
      {"leaky_relu", leaky_relu},
      {"relu", unary("Relu")},
      {"relu6",
       [](const Call& call) { return call.add("Clip", {call.input(), call.number(0), call.number(6)}); }},
      {"sigmoid", unary("Sigmoid")},
      {"silu", silu},
      {"tanh", unary("Tanh")},

      {"add", additive("Add")},
      {"sub", additive("Sub")},
      {"rsub", reverse_subtract},
      {"mul", multiply},
      {"div", divide},
      {"pow", binary("Pow")},
      {"maximum", binary("Max")},
      {"minimum", binary("Min")},

      {"eq", comparison("Equal")},
      {"ne", not_equal},
      {"lt", comparison("Less")},
      {"le", comparison("LessOrEqual")},
      {"gt", comparison("Greater")},
      {"ge", comparison("GreaterOrEqual")},
      {"where", choose},
      {"masked_fill", fill_masked},

      {"dropout", dropout},
      {"feature_dropout", dropout},
      {"zeros_like", [](const Call& call) { return filled_like(call, 0); }},
      {"ones_like", [](const Call& call) { return filled_like(call, 1); }},
      {"full_like", [](const Call& call) { return filled_like(call, call["fill_value"].toScalar()); }},
  };
  const auto share = [&](std::initializer_list<const char*> names, const Translator& translator) {
    for (const auto* name : names) table.emplace(name, translator);
  };
  share({"logical_and", "bitwise_and", "__and__"}, on_bool(binary("And")));
  share({"logical_or", "bitwise_or", "__or__"}, on_bool(binary("Or")));
  share({"logical_not", "bitwise_not"}, on_bool(unary("Not")));
  share({"clamp", "clip", "clamp_min", "clamp_max"}, clamp_to_bounds);
  share({"to", "_to_copy", "type_as", "contiguous", "clone", "detach", "alias"}, pass_on);
  share({"new_zeros", "new_ones", "new_full"}, [](const Call&) { return kConstantResult; });
  return table;
}

}  // namespace wrapq::exporting
