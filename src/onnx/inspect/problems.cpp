// What each target will refuse in a file, or run without a quantized kernel.
#include <ATen/TensorOperators.h>

#include <algorithm>

#include "onnx/inspect/survey.h"

namespace wrapq::exporting {
namespace {

using onnx::TensorProto;

/// Says each problem once, with how often it occurs and where it first does.
class Findings {
 public:
  void add(bool occurs, const std::string& problem, const std::string& place) {
    if (!occurs) return;
    const auto found = std::ranges::find(entries_, problem, &Entry::problem);
    if (found == entries_.end()) return entries_.push_back({problem, place, 0});
    ++found->others;
  }

  std::vector<std::string> lines() const {
    std::vector<std::string> lines;
    for (const Entry& entry : entries_) {
      const std::string more = entry.others > 0 ? fmt::format(" and {} more", entry.others) : "";
      lines.push_back(fmt::format("{}: '{}'{}", entry.problem, entry.place, more));
    }
    return lines;
  }

 private:
  struct Entry {
    std::string problem;
    std::string place;
    int others;
  };
  std::vector<Entry> entries_;
};

bool is_byte(const Rounding* rounding) {
  return rounding != nullptr && (rounding->type == TensorProto::INT8 || rounding->type == TensorProto::UINT8);
}

/// A few rows tell whether a tool has left room.
bool may_saturate(const Layer& layer) {
  constexpr int64_t kRowsLookedAt = 32;
  if (layer.weight.scalar_type() != at::kChar) return false;
  const Tensor rows = layer.weight.slice(0, 0, kRowsLookedAt).movedim(1, -1).flatten(1).to(at::kShort);
  const int64_t paired = rows.size(1) / 2 * 2;
  return (rows.slice(1, 0, paired, 2) + rows.slice(1, 1, paired, 2)).abs().gt(128).any().item<bool>();
}

bool has_rounded_output(const Survey& survey, const Name& output) {
  const auto uses = survey.uses_of(output);
  return !uses.empty() && std::ranges::all_of(uses, [&](const auto& use) {
    return survey.roundings.at(*use.first, use.second) != nullptr;
  });
}

/// Whether the runtime merges a product and the Add of its float bias.
bool becomes_gemm(const Survey& survey, const FileLayer& found) {
  if (found.absorbed.empty() || survey.file_op(*found.absorbed.front()) != "Add") return false;
  const Node& add = *found.absorbed.front();
  if (survey.roundings.at(add, 0) != nullptr || survey.roundings.at(add, 1) != nullptr) return false;
  const auto rank = [&](const Name& value) { return survey.parts.rank_of(value).value_or(0); };
  const int axes = rank(found.input());
  const int bias_axes = rank(add.input(add.input(0) == found.node->output(0) ? 1 : 0));
  return axes == 2 || (axes > 2 && bias_axes <= 2 && has_fixed_shape(survey.parts.types.at(found.input())));
}

void check_layer_for_onnxruntime(const Survey& survey, const FileLayer& found, Findings& findings) {
  const Rounding* input = survey.input_of(found);
  const Rounding* weight = survey.weight_of(found);
  const std::string& op = survey.file_op(*found.node);
  const auto add = [&](bool occurs, const char* problem) {
    findings.add(occurs, problem, found.node->name());
  };
  if (input == nullptr) return;
  const bool has_output = has_rounded_output(survey, found.node->output(0));
  if (weight == nullptr) {
    return add(op != "MatMul" && has_output && !survey.roundings.fenced.contains(found.node->name()),
               "A float layer between Q/DQ pairs is quantized as it loads");
  }
  const bool is_integer = is_byte(input) && is_byte(weight) && weight->granularity != Granularity::group;
  add(!is_integer, "Only 8-bit integers have kernels, so this runs in float");
  if (!is_integer) return;
  add(input->granularity != Granularity::tensor, "An input with several scales has no integer kernel");
  add(op == "MatMul" && input->type == TensorProto::INT8 && input->most_readers > 1,
      "An int8 input that several nodes read leaves them in float on x86");
  add(op == "Conv" && !has_output, "A convolution without a quantized output runs in float");
  add(op == "ConvTranspose", "A transposed convolution has no integer kernel");
  add(op == "Gemm" && found.node->input_size() > 2 && survey.roundings.at(*found.node, 2) == nullptr &&
          !has_output,
      "A Gemm with a float bias runs in float");
  add(op == "MatMul" && becomes_gemm(survey, found),
      "With fixed shapes, a MatMul and its bias become a float Gemm");
  add(op == "ConvInteger" && weight->type == TensorProto::INT8,
      "Older releases cannot load a ConvInteger with int8 weights");
  add(op != "ConvTranspose" && may_saturate(found.layer), "Products can saturate on x86 CPUs without VNNI");
}

std::vector<std::string> problems_in_onnxruntime(const Survey& survey) {
  Findings findings;
  for (const Node* node : survey.parts.index.nodes)
    findings.add(node->domain() == "trt", "It cannot load TensorRT's own ops", node->name());
  const int64_t opset = opset_of(survey.parts.graph.header);
  for (const Rounding& rounding : survey.roundings.tensors) {
    findings.add(rounding.type == TensorProto::FLOAT4E2M1, "It cannot load FP4", rounding.value);
    findings.add(opset < 13 && rounding.most_readers > 0 && rounding.granularity == Granularity::channel,
                 "A Dequantize with a scale for each channel needs opset 13", rounding.value);
  }
  for (const FileLayer& found : survey.parts.layers) {
    if (survey.layer_at(found.node) != nullptr) check_layer_for_onnxruntime(survey, found, findings);
  }
  return findings.lines();
}

std::vector<std::string> problems_in_tensorrt(const Survey& survey) {
  Findings findings;
  for (const Node* node : survey.parts.index.nodes) {
    const std::string& op = survey.file_op(*node);
    const bool is_missing = (op != node->op_type() && op != "Sum") || node->domain() == "com.microsoft";
    findings.add(is_missing, fmt::format("It has no {}", op), node->name());
    const bool reads_codes = is_op(node, {"Gather"}) && survey.roundings.at(*node, 0) != nullptr &&
                             survey.roundings.at(*node, 0)->most_readers == 0;
    findings.add(reads_codes, "Only a Dequantize may read codes", node->name());
  }
  for (const Rounding& rounding : survey.roundings.tensors) {
    const auto add = [&](bool occurs, const char* problem) { findings.add(occurs, problem, rounding.value); };
    const std::string type = type_name(rounding);
    add(rounding.dynamic, "It has no dynamic quantization");
    add(type.starts_with("UINT"), "It takes no unsigned type");
    add(type.ends_with("INT16"), "It has no 16-bit integers");
    add(type == "INT32", "It takes biases only in float");
    add(type.starts_with("INT") && !rounding.is_symmetric(), "It takes no zero point but 0");
    add(rounding.scale.defined() && rounding.scale.le(0).any().item<bool>(), "It takes only positive scales");
    add(!survey.parts.weights.is_constant(rounding.value) && rounding.granularity == Granularity::channel,
        "It takes one scale for an activation");
  }
  return findings.lines();
}

}  // namespace

std::map<std::string, std::vector<std::string>> find_problems(const Survey& survey) {
  return {{"onnxruntime", problems_in_onnxruntime(survey)}, {"tensorrt", problems_in_tensorrt(survey)}};
}

}  // namespace wrapq::exporting
