#include "onnx/block_formats.h"

#include <ATen/TensorOperators.h>

#include <algorithm>

#include "wrapq/core/error.h"

namespace wrapq::exporting {
namespace {

using onnx::TensorProto;

constexpr int64_t kNvfp4Block = 16;
constexpr int64_t kMxBlock = 32;

Name add_own_op(Graph& graph, const std::string& op, const std::vector<Name>& inputs,
                const std::vector<Attribute>& attributes, int outputs = 1) {
  const int before = graph.proto.node_size();
  Name output = graph.add(op, inputs, attributes, outputs);
  if (graph.proto.node_size() > before) graph.proto.mutable_node(before)->set_domain(kTensorRtDomain);
  return output;
}

Name nvfp4_values(Graph& graph, const Name& codes, const Name& block_scales, const Name& tensor_scale) {
  constexpr int64_t kOpsetWithFp4 = 23;
  constexpr int64_t kItsIrVersion = 11;
  for (auto& opset : *graph.header.mutable_opset_import()) {
    if (opset.domain().empty()) opset.set_version(std::max(opset.version(), kOpsetWithFp4));
  }
  graph.header.set_ir_version(std::max(graph.header.ir_version(), kItsIrVersion));
  return graph.add("DequantizeLinear", {codes, graph.add("DequantizeLinear", {block_scales, tensor_scale})},
                   {{"axis", -1}, {"block_size", kNvfp4Block}});
}

Name mxfp8_values(Graph& graph, const Name& codes, const Name& exponents) {
  return add_own_op(graph, "TRT_MXFP8DequantizeLinear", {codes, exponents},
                    {{"axis", -1}, {"block_size", kMxBlock}, {"output_dtype", int64_t{TensorProto::FLOAT}}});
}

}  // namespace

bool has_block_form(const Spec& spec) {
  const Format::Kind kind = Format::named(spec.format).kind;
  return spec.fp8_scale ? kind == Format::Kind::e2m1 && spec.group_size == kNvfp4Block
                        : spec.power_of_two && kind == Format::Kind::e4m3 && spec.group_size == kMxBlock;
}

Name round_in_blocks(Graph& graph, const Name& x, const Quantizer& quantizer) {
  if (!quantizer.spec().fp8_scale) {
    const Name codes = add_own_op(
        graph, "TRT_MXFP8DynamicQuantize", {x},
        {{"axis", -1}, {"block_size", kMxBlock}, {"output_dtype", int64_t{TensorProto::FLOAT8E4M3FN}}}, 2);
    return mxfp8_values(graph, codes, Graph::output(codes, 1));
  }
  const Name scale =
      graph.constant(quantizer.name() + ".scale", quantizer.scale().reshape({}), TensorProto::FLOAT);
  const Name codes = add_own_op(
      graph, "TRT_FP4DynamicQuantize", {x, scale},
      {{"axis", -1}, {"block_size", kNvfp4Block}, {"scale_type", int64_t{TensorProto::FLOAT8E4M3FN}}}, 2);
  return nvfp4_values(graph, codes, Graph::output(codes, 1), scale);
}

Name weight_in_blocks(Graph& graph, const Quantizer& quantizer) {
  const bool is_nvfp4 = quantizer.spec().fp8_scale;
  const Name codes = graph.constant(quantizer.name() + ".codes",
                                    {is_nvfp4 ? TensorProto::FLOAT4E2M1 : TensorProto::FLOAT8E4M3FN,
                                     quantizer.shape(), [&] { return quantizer.codes(); }});
  const Tensor& scales = quantizer.scale();
  if (!is_nvfp4) {
    // frexp's exponent is one more than that of a power of two, and E8M0's bias is 127.
    const Tensor exponents = std::get<1>(scales.frexp()) + 126;
    return mxfp8_values(graph, codes,
                        graph.constant(quantizer.name() + ".scale", exponents, TensorProto::UINT8));
  }
  // The group that holds the weight's peak has the largest scale that E4M3 can give.
  const Tensor whole = scales.max() / Format::named("fp8_e4m3").highest();
  return nvfp4_values(graph, codes,
                      graph.constant(quantizer.name() + ".scale", scales / whole, TensorProto::FLOAT8E4M3FN),
                      graph.constant(quantizer.name() + ".tensor_scale", whole, TensorProto::FLOAT));
}

}  // namespace wrapq::exporting
