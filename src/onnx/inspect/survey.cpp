#include "onnx/inspect/survey.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/eye.h>

#include "onnx/file/signatures.h"

namespace wrapq::exporting {
namespace {

using onnx::TensorProto;

std::unique_ptr<OnnxModel> stripped_model(const std::filesystem::path& path, Roundings& roundings) {
  Source source = read_model(path);
  roundings = strip_quantization(source.graph);
  check_signatures(source.graph);
  return std::make_unique<OnnxModel>(std::make_unique<OnnxModel::Contents>(std::move(source), nullptr));
}

bool is_orthogonal(const Tensor& weight) {
  constexpr int64_t kWidestMix = 512;
  if (weight.dim() != 2 || weight.size(0) != weight.size(1) || weight.size(0) > kWidestMix) return false;
  const Tensor matrix = weight.to(at::kFloat);
  return (matrix.mm(matrix.t()) - at::eye(matrix.size(0))).abs().max().item<float>() < 1e-2;
}

}  // namespace

Survey::Survey(const std::filesystem::path& path)
    : model(stripped_model(path, roundings)), parts(model->contents().parts()) {
  for (const FileLayer& found : parts.layers) {
    const Rounding* weight = weight_of(found);
    if (weight == nullptr && !found.layer.bias.defined() && is_orthogonal(found.layer.weight))
      mixes_.insert(found.node);
    constant_kinds_.try_emplace(weight, found.layer.kind == Layer::Kind::embedding ? "tables" : "weights");
    constant_kinds_.try_emplace(roundings.at(*found.node, 2), "biases");
    for (const Node* node : found.absorbed) {
      for (const int input : {0, 1}) {
        if (is_op(node, {"Add"})) constant_kinds_.try_emplace(roundings.at(*node, input), "biases");
      }
    }
  }
}

const FileLayer* Survey::layer_at(const Node* node) const {
  return mixes_.contains(node) ? nullptr : parts.layer_at(node);
}

const Rounding* Survey::weight_of(const FileLayer& layer) const {
  return roundings.at(*layer.node, layer.layer.kind == Layer::Kind::embedding ? 0 : 1);
}

const Rounding* Survey::input_of(const FileLayer& layer) const {
  return layer.layer.kind == Layer::Kind::embedding ? nullptr : roundings.at(*layer.node, 0);
}

std::vector<std::pair<const Node*, int>> Survey::uses_of(const Name& value) const {
  std::vector<std::pair<const Node*, int>> uses;
  std::vector values{value};
  for (size_t i = 0; i < values.size(); ++i) {
    for (const Node* node : parts.index.readers(values[i])) {
      for (int input = 0; input < node->input_size(); ++input) {
        if (node->input(input) != values[i]) continue;
        if (input == 0 && moves_values(*node)) {
          values.insert(values.end(), node->output().begin(), node->output().end());
        } else {
          uses.emplace_back(node, input);
        }
      }
    }
  }
  return uses;
}

const std::string& Survey::file_op(const Node& node) const {
  const auto found = roundings.file_ops.find(node.name());
  return found == roundings.file_ops.end() ? node.op_type() : found->second;
}

QuantizedTensor Survey::describe(const Rounding& rounding) const {
  const auto kind = constant_kinds_.find(&rounding);
  return {.name = rounding.value,
          .kind = !parts.weights.is_constant(rounding.value) ? origin_of(*this, rounding.value)
                  : kind != constant_kinds_.end()            ? kind->second
                                                             : "other constants",
          .type = type_name(rounding),
          .granularity = rounding.granularity,
          .group_size = rounding.group_size,
          .symmetric = rounding.is_symmetric(),
          .dynamic = rounding.dynamic,
          .scale = rounding.scale};
}

std::string type_name(const Rounding& rounding) {
  return rounding.is_nf4 ? "NF4" : TensorProto::DataType_Name(rounding.type);
}

std::string format_name(const Rounding& rounding) {
  static const std::map<DataType, std::string> names = {{TensorProto::INT4, "int4"},
                                                        {TensorProto::UINT4, "uint4"},
                                                        {TensorProto::INT8, "int8"},
                                                        {TensorProto::UINT8, "uint8"},
                                                        {TensorProto::INT16, "int16"},
                                                        {TensorProto::UINT16, "uint16"},
                                                        {TensorProto::FLOAT8E4M3FN, "fp8_e4m3"},
                                                        {TensorProto::FLOAT8E5M2, "fp8_e5m2"}};
  const auto found = names.find(rounding.type);
  return rounding.is_nf4 ? "nf4" : found == names.end() ? "" : found->second;
}

}  // namespace wrapq::exporting
