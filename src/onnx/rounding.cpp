#include "onnx/rounding.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <limits>

#include "onnx/block_formats.h"
#include "onnx/operators.h"
#include "wrapq/core/error.h"

namespace wrapq::exporting {
namespace {

using onnx::TensorProto;

Format format_of(const Quantizer& quantizer) { return Format::named(quantizer.spec().format); }

bool is_grouped(const Quantizer& quantizer) { return quantizer.spec().granularity == Granularity::group; }

DataType scale_type(const Quantizer& quantizer) {
  return quantizer.spec().float16_scale ? TensorProto::FLOAT16 : TensorProto::FLOAT;
}

/// The narrowest type of ONNX that holds `format`.
DataType code_type(const Format& format) {
  if (format.kind == Format::Kind::e4m3) return TensorProto::FLOAT8E4M3FN;
  if (format.kind == Format::Kind::e5m2) return TensorProto::FLOAT8E5M2;
  if (format.bits <= 4) return format.is_signed ? TensorProto::INT4 : TensorProto::UINT4;
  if (format.bits <= 8) return format.is_signed ? TensorProto::INT8 : TensorProto::UINT8;
  return format.is_signed ? TensorProto::INT16 : TensorProto::UINT16;
}

/// The axis counts from the end, since a scale that broadcasts may have fewer axes than its tensor.
ScaleLayout broadcast_layout(const Tensor& scale) {
  if (scale.numel() == 1) return {};
  const auto sizes = scale.sizes();
  return {{scale.numel()}, std::ranges::max_element(sizes) - sizes.end()};
}

/// ONNX Runtime fuses a weight's DQ only if its axis counts from the start.
ScaleLayout weight_layout(const Quantizer& quantizer, const Ints& shape) {
  const auto& scale = quantizer.scale();
  const int64_t rank = std::ssize(shape);
  if (is_grouped(quantizer)) return {scale.sizes().vec(), rank - 1, quantizer.spec().group_size};
  if (std::ranges::count(scale.sizes(), 1) + 1 < scale.dim())
    return {scale.sizes().vec(), rank - 1, shape.back()};
  auto layout = broadcast_layout(scale);
  if (layout.axis) *layout.axis += rank;
  return layout;
}

Name clip_to_format(Graph& graph, const Name& x, const Quantizer& quantizer) {
  const auto format = format_of(quantizer);
  const auto bound = [&](const char* suffix, float code) {
    const auto values = (code - quantizer.zero_point().to(at::kFloat)) * quantizer.scale();
    return graph.constant(quantizer.name() + suffix, values.numel() == 1 ? values.reshape({}) : values,
                          TensorProto::FLOAT);
  };
  const auto low = bound(".low", format.lowest());
  const auto high = bound(".high", format.highest());
  if (quantizer.scale().numel() == 1) return graph.add("Clip", {x, low, high});
  return graph.add("Min", {graph.add("Max", {x, low}), high});
}

Name round_dynamically(Graph& graph, const Name& x) {
  const auto codes = graph.add("DynamicQuantizeLinear", {x}, {}, 3);
  return graph.add("DequantizeLinear", {codes, Graph::output(codes, 1), Graph::output(codes, 2)});
}

Name codes_name(const Quantizer& quantizer) { return quantizer.name() + ".codes"; }

/// Gather takes no 4-bit or FP8 tensor. A runtime widens those once, as it loads the file.
Name gatherable(Graph& graph, const Name& constant) {
  const auto type = graph.constants.at(constant).type;
  if (is_nibble(type)) return graph.cast(constant, TensorProto::INT8);
  if (type == TensorProto::FLOAT8E4M3FN || type == TensorProto::FLOAT8E5M2) {
    return graph.cast(constant, TensorProto::FLOAT16);
  }
  return constant;
}

/// One input of a weight's DQ, in the given form. `x` is `constant`, or made from it.
Name in_form(Graph& graph, Name x, const Name& constant, const WeightForm& form) {
  const Constant& stored = graph.constants.at(constant);
  if (form.transposed && stored.dims.size() == 2) x = graph.add("Transpose", {x}, {{"perm", Ints{1, 0}}});
  const bool widens = is_nibble(stored.type) && (form.widened || form.copy > 0);
  if (widens) x = graph.cast(x, TensorProto::INT8);
  if (form.copy > 0) {
    // Each slice takes everything, but equal nodes would be merged, so each ends elsewhere past the end.
    const auto flat = stored.dims.empty() ? graph.add("Unsqueeze", {x, graph.ints({0})}) : x;
    x = graph.add("Slice",
                  {flat, graph.ints({0}), graph.ints({c10::multiply_integers(stored.dims) + form.copy})});
    if (stored.dims.empty()) x = graph.add("Squeeze", {x});
  }
  return widens && !form.widened ? graph.cast(x, stored.type) : x;
}

Name as_float(Graph& graph, const Name& x, const Name& source) {
  return graph.constants.at(source).type == TensorProto::FLOAT ? x : graph.cast(x, TensorProto::FLOAT);
}

/// A table's scale or zero point in float, shaped to broadcast against its rows at `ids`.
Name row_parameter(Graph& graph, const Name& constant, const ScaleLayout& layout, int64_t width,
                   const Name& ids) {
  if (layout.block == 0) {
    // The runtime folds this into a constant of its own. It fuses a tied head only if that shares none.
    const auto shaped =
        graph.add("Unsqueeze", {as_float(graph, constant, constant), graph.ints({layout.axis == 0 ? 1 : 0})});
    return layout.axis == 0 ? graph.add("Gather", {shaped, ids}) : shaped;
  }
  const auto rows = as_float(graph, graph.add("Gather", {gatherable(graph, constant), ids}), constant);
  const auto groups =
      graph.constant(fmt::format("groups({},{})", width, layout.block),
                     at::arange(width, at::kLong).floor_divide(layout.block), TensorProto::INT64);
  return graph.add("Gather", {rows, groups}, {{"axis", -1}});
}

/// Stores the scales as E4M3 numbers, if that is exact, and returns the power of two to multiply them by.
Name store_fp8_scales(Graph& graph, const Quantizer& quantizer, StoredWeight& stored) {
  const Tensor power = power_for_fp8(quantizer.scale());
  const Tensor numbers = quantizer.scale() / power;
  if (!numbers.to(at::kFloat8_e4m3fn).to(at::kFloat).equal(numbers)) return {};
  stored.scale = graph.constant(quantizer.name() + ".fp8_scale", numbers, TensorProto::FLOAT8E4M3FN);
  return graph.constant(quantizer.name() + ".tensor_scale", power, TensorProto::FLOAT);
}

}  // namespace

StoredWeight store_weight(Graph& graph, const Quantizer& quantizer, const Ints& shape) {
  const auto format = format_of(quantizer);
  if (format.is_table())
    fail("export_onnx: '{}' is {}, which only the weight of a Linear can be.", quantizer.name(),
         format.name());
  const auto type = code_type(format);
  StoredWeight stored{.layout = weight_layout(quantizer, shape)};
  stored.codes = graph.constant(codes_name(quantizer), {type, shape, [&] { return quantizer.codes(); }});

  const auto scale = quantizer.scale().reshape(stored.layout.dims);
  const bool fits_half = is_grouped(quantizer) && scale.to(at::kHalf).to(at::kFloat).equal(scale);
  stored.scale = graph.constant(quantizer.name() + ".scale", scale,
                                fits_half ? TensorProto::FLOAT16 : scale_type(quantizer));
  // Integer kernels want even a zero point of 0, but one for every group would only fill the file.
  if (format.is_integer() && (!is_grouped(quantizer) || quantizer.zero_point().any().item<bool>())) {
    stored.zero_point = graph.constant(quantizer.name() + ".zero_point",
                                       quantizer.zero_point().reshape(stored.layout.dims), type);
  }
  return stored;
}

void check_form(const Site& site, const Target& target) {
  const auto& spec = site.quantizer->spec();
  const auto refuse = [&](const std::string& rule) {
    fail("export_onnx: '{}' is {}, and {}. Give it another spec, or skip it.", site.name, spec.describe(),
         rule);
  };
  const auto kind = format_of(*site.quantizer).kind;
  if (is_block_format(spec)) {
    if (!has_block_form(spec))
      refuse("TensorRT has a form only for NVFP4 and MXFP8, so it can only be simulated and saved");
    if (site.role != Role::weight && site.role != Role::input)
      refuse("only a Linear's weight and input can be");
    return;
  }
  const bool is_packed = target.packs_weights && site.role == Role::weight && is_packable(spec);
  if (kind == Format::Kind::e2m1 || (format_of(*site.quantizer).is_table() && !is_packed))
    refuse("ONNX opset 21 has no FP4 or NF4 type");
  if (format_of(*site.quantizer).bits > 8 && !target.wide_integers)
    refuse(target.name + " takes no integer of more than 8 bits");
  if (target.has_few_forms && kind == Format::Kind::e5m2) refuse(target.name + " has no FP8 but E4M3");
  if (target.has_few_forms && site.role == Role::weight && spec.format == "int4" && spec.group_size != 64 &&
      spec.group_size != 128)
    refuse(target.name + " takes int4 only in groups of 64 or 128");
  if (target.has_few_forms && spec.fp8_scale) refuse(target.name + " has FP8 scales only for NVFP4");
  if (site.is_constant()) return;
  const auto granularity = spec.granularity.value_or(Granularity::tensor);
  if (spec.dynamic && (spec.format != "uint8" || granularity != Granularity::tensor || spec.is_symmetric() ||
                       spec.power_of_two)) {
    refuse("the only dynamic rounding in ONNX is asymmetric uint8 per tensor");
  }
  if (granularity == Granularity::token || granularity == Granularity::group) {
    refuse("an activation is exported with one scale, or one a channel");
  }
}

DataType activation_type(const Quantizer& quantizer, const Target& target) {
  auto format = format_of(quantizer);
  format.bits = std::max(format.bits, 8);
  if (format.bits == 8 && target.asymmetric) format.is_signed = false;
  return code_type(format);
}

Name round_activation(Graph& graph, const Name& x, const Quantizer& quantizer, const Target& target) {
  if (is_block_format(quantizer.spec())) return round_in_blocks(graph, x, quantizer);
  if (quantizer.spec().dynamic) return round_dynamically(graph, x);
  const auto format = format_of(quantizer);
  const auto type = activation_type(quantizer, target);
  const auto layout = broadcast_layout(quantizer.scale());
  const auto real = scale_type(quantizer);
  const auto scale =
      graph.constant(quantizer.name() + ".scale", quantizer.scale().reshape(layout.dims), real);
  if (!format.is_integer()) {
    // Given a zero point, ONNX Runtime drops a Relu before an FP8 Q.
    auto attributes = layout.attributes();
    attributes.push_back({"output_dtype", int64_t{type}});
    const auto codes = graph.add("QuantizeLinear", {graph.narrow(x, real), scale}, attributes);
    return graph.widen(graph.add("DequantizeLinear", {codes, scale}, layout.attributes()), real);
  }
  const int shift = format.is_signed && type == TensorProto::UINT8 ? 128 : 0;
  const auto zero_point = graph.constant(quantizer.name() + ".zero_point",
                                         quantizer.zero_point().reshape(layout.dims) + shift, type);
  const auto bounded = format.bits % 8 == 0 ? x : clip_to_format(graph, x, quantizer);
  const auto codes =
      graph.add("QuantizeLinear", {graph.narrow(bounded, real), scale, zero_point}, layout.attributes());
  return graph.widen(graph.add("DequantizeLinear", {codes, scale, zero_point}, layout.attributes()), real);
}

Name dequantized_weight(Graph& graph, const Quantizer& quantizer, const Ints& shape, WeightForm form) {
  if (is_block_format(quantizer.spec())) return weight_in_blocks(graph, quantizer);
  auto stored = store_weight(graph, quantizer, shape);
  const Name tensor_scale = quantizer.spec().fp8_scale ? store_fp8_scales(graph, quantizer, stored) : Name();
  std::vector inputs{stored.codes, stored.scale};
  if (!stored.zero_point.empty()) inputs.push_back(stored.zero_point);
  // The runtime slices no FP8 tensor.
  if (!tensor_scale.empty())
    inputs[1] = graph.add("Mul", {tensor_scale, graph.cast(stored.scale, TensorProto::FLOAT)});
  WeightForm codes_form = form;
  if (form.local && format_of(quantizer).is_integer()) codes_form.copy += 1;
  inputs[0] = in_form(graph, stored.codes, stored.codes, codes_form);
  inputs[1] = in_form(graph, inputs[1], stored.scale, form);
  if (inputs.size() > 2) inputs[2] = in_form(graph, stored.zero_point, stored.zero_point, form);
  if (form.transposed && stored.layout.axis) stored.layout.axis = 1 - *stored.layout.axis;
  if (!quantizer.spec().float16_scale && tensor_scale.empty())
    inputs[1] = as_float(graph, inputs[1], stored.scale);
  return graph.widen(graph.add("DequantizeLinear", inputs, stored.layout.attributes()),
                     scale_type(quantizer));
}

Name dequantized_gain(Graph& graph, const Quantizer& quantizer, const Constant& gain) {
  // These take the name, and so the place, of the codes that were kept at conversion.
  graph.constant(codes_name(quantizer), quantizer.quantize(gain.load()), code_type(format_of(quantizer)));
  return dequantized_weight(graph, quantizer, gain.dims);
}

Name dequantized_rows(Graph& graph, const Quantizer& quantizer, const Ints& shape, const Name& ids,
                      const std::string& name) {
  const auto stored = store_weight(graph, quantizer, shape);
  const auto parameter = [&](const Name& name) {
    return row_parameter(graph, name, stored.layout, shape[1], ids);
  };
  const auto codes = graph.add("Gather", {gatherable(graph, stored.codes), ids});
  if (Node& last = *graph.proto.mutable_node()->rbegin(); last.output(0) == codes) last.set_name(name);
  auto rows = graph.cast(codes, TensorProto::FLOAT);
  if (quantizer.zero_point().any().item<bool>())
    rows = graph.add("Sub", {rows, parameter(stored.zero_point)});
  return graph.add("Mul", {rows, parameter(stored.scale)});
}

Name dequantized_bias(Graph& graph, const Layer& layer) {
  using Limits = std::numeric_limits<int32_t>;
  const auto scale = layer.bias_scale().flatten();
  const auto codes =
      (layer.corrected_bias() / scale).round().to(at::kDouble).clamp(Limits::min(), Limits::max());
  const auto stem = layer.name + ".bias";
  return graph.add("DequantizeLinear",
                   {graph.constant(stem + ".codes", codes, TensorProto::INT32),
                    graph.constant(stem + ".scale", scale, TensorProto::FLOAT)},
                   {{"axis", 0}});
}

}  // namespace wrapq::exporting
