#include "onnx/operators.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>

#include <bit>

#include "onnx/rounding.h"
#include "wrapq/core/error.h"

namespace wrapq::exporting {
namespace {

using onnx::TensorProto;

bool is_byte(const Spec& spec) {
  const Format format = Format::named(spec.format);
  return format.is_integer() && format.bits > 4 && format.bits <= 8;
}

/// Gives the node that was added last the name and the domain that it should have.
Name christen(Graph& graph, const Name& output, const std::string& name, const std::string& domain = "") {
  Node& last = *graph.proto.mutable_node()->rbegin();
  if (last.output(0) != output) return output;
  last.set_name(name);
  if (!domain.empty()) last.set_domain(domain);
  return output;
}

/// Codes of four bits, [rows, columns], two to a byte once each row is filled up to `width`.
Tensor packed_rows(const Tensor& codes, int64_t width, int64_t filler) {
  const Tensor filled =
      width == codes.size(1) ? codes : at::constant_pad_nd(codes, {0, width - codes.size(1)}, filler);
  return pack_codes(filled.to(at::kByte).contiguous(), 4);
}

Name integer_blocks_product(Graph& graph, const Name& x, const Quantizer& quantizer, int64_t accuracy_level) {
  const int64_t outputs = quantizer.shape()[0];
  const int64_t block = quantizer.spec().group_size;
  const int64_t blocks = quantizer.scale().size(1);
  // The op's codes are unsigned, with 8 for zero unless it is told otherwise.
  const int64_t shift = Format::named(quantizer.spec().format).is_signed ? 8 : 0;
  std::vector inputs{
      x,
      graph.constant(quantizer.name() + ".packed",
                     {TensorProto::UINT8,
                      {outputs, blocks, block / 2},
                      [=, &quantizer] { return packed_rows(quantizer.codes() + shift, blocks * block, 8); }}),
      graph.constant(quantizer.name() + ".scales", quantizer.scale().flatten(), TensorProto::FLOAT)};
  if (const Tensor points = quantizer.zero_point() + shift; points.ne(8).any().item<bool>()) {
    inputs.push_back(graph.constant(quantizer.name() + ".zero_points",
                                    packed_rows(points, blocks + blocks % 2, 8), TensorProto::UINT8));
  }
  std::vector<Attribute> attributes{
      {"K", quantizer.shape()[1]}, {"N", outputs}, {"bits", 4}, {"block_size", block}};
  if (accuracy_level > 0) attributes.push_back({"accuracy_level", accuracy_level});
  return graph.add("MatMulNBits", inputs, attributes);
}

Name table_blocks_product(Graph& graph, Name x, const Quantizer& quantizer) {
  const int64_t outputs = quantizer.shape()[0];
  const int64_t block = quantizer.spec().group_size;
  const int64_t width = quantizer.scale().size(1) * block;
  // The op's blocks run on from row to row, so a short last one is filled, and the input with it.
  if (const int64_t missing = width - quantizer.shape()[1]; missing > 0) {
    const Name first = graph.add("Gather", {x, graph.ints(Ints(missing, 0))}, {{"axis", -1}});
    x = graph.add("Concat", {x, first}, {{"axis", -1}});
  }
  const bool is_normal = Format::named(quantizer.spec().format).kind == Format::Kind::nf4;
  const auto load = [=, &quantizer] {
    constexpr int64_t kCodeOfZero = 7;
    // Our codes ascend with their values. bitsandbytes gives FP4 a sign bit and an order of its own.
    const Tensor order = at::tensor({11, 10, 13, 12, 15, 14, 9, 0, 0, 1, 6, 7, 4, 5, 2, 3}, at::kByte);
    const Tensor codes = is_normal ? quantizer.codes() : order.take(quantizer.codes().to(at::kLong));
    const Tensor bytes = packed_rows(codes, width, is_normal ? kCodeOfZero : 0);
    // Here the first of two codes is in the high bits.
    return bytes.bitwise_left_shift(4).bitwise_or_(bytes.bitwise_right_shift(4));
  };
  return graph.add(
      "MatMulBnb4",
      {x, graph.constant(quantizer.name() + ".packed", {TensorProto::UINT8, {outputs * width / 2}, load}),
       graph.constant(quantizer.name() + ".scales", quantizer.scale().flatten(), TensorProto::FLOAT)},
      {{"K", width}, {"N", outputs}, {"block_size", block}, {"quant_type", is_normal ? 1 : 0}});
}

}  // namespace

bool has_dynamic_product(const Layer& layer) {
  return layer.target->reads_codes && layer.kind == Layer::Kind::linear && layer.has_dynamic_operands() &&
         layer.input_site.rounds() && layer.weight_site.rounds() &&
         is_byte(layer.weight_site.quantizer->spec());
}

Name dynamic_product(Graph& graph, const Name& x, const Layer& layer, const std::string& name) {
  const Quantizer& quantizer = *layer.weight_site.quantizer;
  const StoredWeight weight = store_weight(graph, quantizer, quantizer.shape());
  const Name codes = graph.add("DynamicQuantizeLinear", {x}, {}, 3);
  const Name columns = graph.add("Transpose", {weight.codes}, {{"perm", Ints{1, 0}}});
  const Name sums = christen(
      graph, graph.add("MatMulInteger", {codes, columns, Graph::output(codes, 2), weight.zero_point}), name);
  return graph.add("Mul", {graph.cast(sums, TensorProto::FLOAT),
                           graph.add("Mul", {Graph::output(codes, 1), weight.scale})});
}

bool is_packable(const Spec& spec) {
  const Format format = Format::named(spec.format);
  return format.bits == 4 && format.kind != Format::Kind::e2m1 && spec.group_size >= 16 &&
         spec.group_size <= 256 && std::has_single_bit(static_cast<uint64_t>(spec.group_size));
}

bool has_packed_product(const Layer& layer) {
  return layer.target->packs_weights && layer.kind == Layer::Kind::linear && layer.weight_site.rounds() &&
         is_packable(layer.weight_site.quantizer->spec());
}

Name packed_product(Graph& graph, const Name& x, const Layer& layer, const std::string& name,
                    int64_t accuracy_level) {
  const Quantizer& quantizer = *layer.weight_site.quantizer;
  const Name product = Format::named(quantizer.spec().format).is_integer()
                           ? integer_blocks_product(graph, x, quantizer, accuracy_level)
                           : table_blocks_product(graph, x, quantizer);
  return christen(graph, product, name, kRuntimeDomain);
}

bool is_foldable(const Quantizer& quantizer) {
  return is_byte(quantizer.spec()) && quantizer.spec().granularity != Granularity::group;
}

Name foldable_weight(Graph& graph, const Quantizer& quantizer, const Ints& shape) {
  const StoredWeight weight = store_weight(graph, quantizer, shape);
  const auto spread = [&](const Name& x) {
    return quantizer.scale().numel() == 1
               ? x
               : graph.add("Reshape", {x, graph.ints(quantizer.scale().sizes().vec())});
  };
  Name values = graph.cast(weight.codes, TensorProto::FLOAT);
  if (quantizer.zero_point().any().item<bool>())
    values = graph.add("Sub", {values, spread(graph.cast(weight.zero_point, TensorProto::FLOAT))});
  return graph.add("Mul", {values, spread(weight.scale)});
}

}  // namespace wrapq::exporting
