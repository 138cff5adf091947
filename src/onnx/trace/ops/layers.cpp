#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <limits>
#include <numeric>

#include "onnx/trace/call.h"

namespace wrapq::exporting {
namespace {

Name linear(const Call& call) {
  if (call["weight"].toTensor().dim() != 2) call.refuse("a weight that is not a matrix");
  const auto weight = call.add("Transpose", {call.operand(call["weight"])}, {{"perm", Ints{1, 0}}});
  const auto product = call.add("MatMul", {call.input(), weight});
  return call.has("bias") ? call.add("Add", {product, call.operand(call["bias"])}) : product;
}

Name matrix_product(const Call& call) { return call.add("MatMul", {call.input(), call.operand(call[1])}); }

Name embedding(const Call& call) { return call.add("Gather", {call.input(), call.value(call["indices"])}); }

/// A setting with one entry a spatial axis. One number stands for all.
Ints per_axis(const c10::IValue& setting, int64_t axes) {
  const auto values = setting.toIntVector();
  return values.size() == 1 ? Ints(axes, values[0]) : values;
}

/// Padding as ONNX lists it: every start, then every end.
Ints on_both_sides(const Ints& padding) {
  Ints pads = padding;
  pads.insert(pads.end(), padding.begin(), padding.end());
  return pads;
}

/// Adds an op on [batch, channels, ...], whose input may lack the batch axis.
Name add_spatial(const Call& call, const char* op, int64_t axes, std::vector<Name> inputs,
                 const std::vector<Attribute>& attributes) {
  if (call.self().dim() == axes + 2) return call.add(op, inputs, attributes);
  const auto batch_axis = call.graph.ints({0});
  inputs[0] = call.add("Unsqueeze", {inputs[0], batch_axis});
  return call.add("Squeeze", {call.add(op, inputs, attributes), batch_axis});
}

Ints convolution_pads(const Call& call, const Ints& kernel, const Ints& dilation) {
  const int64_t axes = std::ssize(kernel);
  if (!call["padding"].isString()) return on_both_sides(per_axis(call["padding"], axes));
  Ints pads(2 * axes, 0);
  if (call["padding"].toStringRef() == "valid") return pads;
  for (int64_t axis = 0; axis < axes; ++axis) {
    const int64_t total = dilation[axis] * (kernel[axis] - 1);
    pads[axis] = total / 2;
    pads[axes + axis] = total - total / 2;
  }
  return pads;
}

Name convolution(const Call& call) {
  const auto kernel = call["weight"].toTensor().sizes().slice(2).vec();
  const int64_t axes = std::ssize(kernel);
  const auto dilation = per_axis(call["dilation"], axes);
  std::vector<Attribute> attributes = {{"kernel_shape", kernel},
                                       {"strides", per_axis(call["stride"], axes)},
                                       {"pads", convolution_pads(call, kernel, dilation)},
                                       {"dilations", dilation},
                                       {"group", call["groups"].toInt()}};
  const bool transposed = call.has("transposed") ? call["transposed"].toBool() : call.has("output_padding");
  if (transposed) attributes.push_back({"output_padding", per_axis(call["output_padding"], axes)});
  std::vector inputs{call.input(), call.operand(call["weight"])};
  if (call.has("bias")) inputs.push_back(call.operand(call["bias"]));
  return add_spatial(call, transposed ? "ConvTranspose" : "Conv", axes, inputs, attributes);
}

Name pad(const Call& call) {
  static const std::map<std::string, std::string> modes = {
      {"constant", "constant"}, {"reflect", "reflect"}, {"replicate", "edge"}, {"circular", "wrap"}};
  // Torch lists pairs, from the last axis.
  const auto pairs = call["pad"].toIntVector();
  const int64_t rank = call.self().dim();
  Ints pads(2 * rank, 0);
  for (int64_t pair = 0; pair < std::ssize(pairs) / 2; ++pair) {
    pads[rank - 1 - pair] = pairs[2 * pair];
    pads[2 * rank - 1 - pair] = pairs[2 * pair + 1];
  }
  std::vector inputs{call.input(), call.graph.ints(pads)};
  if (call.has("value")) inputs.push_back(call.operand(call["value"]));
  const auto& mode = modes.at(call.has("mode") ? call["mode"].toStringRef() : "constant");
  return call.add("Pad", inputs, {{"mode", mode}});
}

std::vector<Attribute> pooling_window(const Call& call, int64_t axes) {
  const auto kernel = per_axis(call["kernel_size"], axes);
  const auto stride = per_axis(call["stride"], axes);
  return {{"kernel_shape", kernel},
          {"strides", stride.empty() ? kernel : stride},
          {"pads", on_both_sides(per_axis(call["padding"], axes))}};
}

Name max_pool(const Call& call, int64_t axes) {
  auto attributes = pooling_window(call, axes);
  attributes.push_back({"dilations", per_axis(call["dilation"], axes)});
  attributes.push_back({"ceil_mode", int64_t{call["ceil_mode"].toBool()}});
  return add_spatial(call, "MaxPool", axes, {call.input()}, attributes);
}

Name average_pool(const Call& call, int64_t axes) {
  if (call["ceil_mode"].toBool() || call.has("divisor_override"))
    call.refuse("ceil_mode or divisor_override");
  auto attributes = pooling_window(call, axes);
  attributes.push_back({"count_include_pad", int64_t{call["count_include_pad"].toBool()}});
  return add_spatial(call, "AveragePool", axes, {call.input()}, attributes);
}

Name adaptive_average_pool(const Call& call, int64_t axes) {
  Ints kernel;
  bool is_global = true;
  for (int64_t axis = -axes; axis < 0; ++axis) {
    if (call.self().size(axis) % call.result().size(axis) != 0)
      call.refuse("a size that does not divide the input's");
    kernel.push_back(call.self().size(axis) / call.result().size(axis));
    is_global = is_global && call.result().size(axis) == 1;
  }
  if (is_global) return add_spatial(call, "GlobalAveragePool", axes, {call.input()}, {});
  return add_spatial(call, "AveragePool", axes, {call.input()},
                     {{"kernel_shape", kernel}, {"strides", kernel}});
}

Name gain_or_ones(const Call& call, at::IntArrayRef shape) {
  return call.operand(call.has("weight") ? call["weight"] : at::ones(shape));
}

Name batch_norm(const Call& call) {
  if (call["training"].toBool()) call.refuse("the batch's own statistics");
  const int64_t channels = call.self().size(1);
  const auto bias = call.operand(call.has("bias") ? call["bias"] : at::zeros({channels}));
  return call.add("BatchNormalization",
                  {call.input(), gain_or_ones(call, {channels}), bias, call.operand(call["running_mean"]),
                   call.operand(call["running_var"])},
                  {{"epsilon", static_cast<float>(call["eps"].toDouble())}});
}

Name layer_norm(const Call& call) {
  const auto shape = call["normalized_shape"].toIntVector();
  std::vector inputs{call.input(), gain_or_ones(call, shape)};
  if (call.has("bias")) inputs.push_back(call.operand(call["bias"]));
  return call.add("LayerNormalization", inputs,
                  {{"axis", -std::ssize(shape)}, {"epsilon", static_cast<float>(call["eps"].toDouble())}});
}

/// Opset 21 has no such op. ONNX Runtime fuses this very sequence.
Name rms_norm(const Call& call) {
  Ints axes(call["normalized_shape"].toIntVector().size());
  std::iota(axes.begin(), axes.end(), -std::ssize(axes));
  const double epsilon = call["eps"].toOptional<double>().value_or(std::numeric_limits<float>::epsilon());
  const auto x = call.input();
  const auto mean = call.add("ReduceMean", {call.add("Pow", {x, call.number(2)}), call.graph.ints(axes)});
  const auto normalized =
      call.add("Div", {x, call.add("Sqrt", {call.add("Add", {mean, call.number(epsilon)})})});
  return call.has("weight") ? call.add("Mul", {normalized, call.operand(call["weight"])}) : normalized;
}

}  // namespace

Translators layer_translators() {
  Translators table = {{"linear", linear},
                       {"matmul", matrix_product},
                       {"mm", matrix_product},
                       {"bmm", matrix_product},
                       {"embedding", embedding},
                       {"convolution", convolution},
                       {"pad", pad},
                       {"constant_pad_nd", pad},
                       {"batch_norm", batch_norm},
                       {"layer_norm", layer_norm},
                       {"rms_norm", rms_norm}};
  for (const int64_t axes : {1, 2, 3}) {
    const auto named = [&](const char* stem) -> Translator& {
      return table[fmt::format("{}{}d", stem, axes)];
    };
    named("conv") = convolution;
    named("conv_transpose") = convolution;
    named("max_pool") = [axes](const Call& call) { return max_pool(call, axes); };
    named("avg_pool") = [axes](const Call& call) { return average_pool(call, axes); };
    named("adaptive_avg_pool") = [axes](const Call& call) { return adaptive_average_pool(call, axes); };
  }
  return table;
}

}  // namespace wrapq::exporting
