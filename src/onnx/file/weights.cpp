#include "onnx/file/weights.h"

#include <algorithm>
#include <set>

#include "onnx/tidy.h"
#include "onnx/writer.h"

namespace wrapq::exporting {
namespace {

using onnx::TensorProto;

bool always_gives_the_same(const Node& node) {
  return node.domain().empty() && subgraphs_of(node).empty() && !node.op_type().starts_with("Random") &&
         !is_op(&node, {"Bernoulli", "Multinomial", "Dropout"});
}

}  // namespace

bool is_float(int64_t type) {
  return type == TensorProto::FLOAT || type == TensorProto::FLOAT16 || type == TensorProto::BFLOAT16;
}

Weights::Weights(const Graph& graph, const Index& index, Runtime* runtime) : graph_(graph) {
  constants_.insert("");
  for (const auto& [name, constant] : graph.constants) {
    constants_.insert(name);
    if (is_float(constant.type)) views_[name] = {name, constant.type};
  }
  std::set<Name> wanted;
  for (const Node* node : index.nodes) {
    const auto known = [&](const Name& name) { return is_constant(name); };
    if (always_gives_the_same(*node) && std::ranges::all_of(node->input(), known)) {
      constants_.insert(node->output().begin(), node->output().end());
      follow(*node);
    } else if (is_op(node, {"MatMul", "Gemm", "Conv", "ConvTranspose"})) {
      for (const Name& name : {input_of(*node, 1), input_of(*node, 2)}) {
        if (!name.empty() && is_constant(name) && !views_.contains(name) && !graph.constants.contains(name))
          wanted.insert(name);
      }
    }
  }
  if (runtime != nullptr && !wanted.empty()) compute({wanted.begin(), wanted.end()}, index, *runtime);
}

void Weights::follow(const Node& node) {
  const auto found = views_.find(input_of(node, 0));
  if (found == views_.end()) return;
  View view = found->second;
  if (is_op(&node, {"Cast"}) && is_float(int_attribute(node, "to", 0))) {
    view.type = static_cast<DataType>(int_attribute(node, "to", 0));
  } else if (is_op(&node, {"Transpose"}) && graph_.constants.at(view.root).dims.size() == 2) {
    view.transposed = view.transposed != (ints_attribute(node, "perm", {1, 0}) == Ints{1, 0});
  } else {
    return;
  }
  views_[node.output(0)] = view;
}

void Weights::compute(const std::vector<Name>& names, const Index& index, Runtime& runtime) {
  Graph part = graph_;
  part.proto = {};
  part.proto.set_name("weights");
  for (const Node* node : index.nodes) {
    if (is_constant(node->output(0)) && !is_op(node, {"Identity"})) *part.proto.add_node() = *node;
  }
  for (const Name& name : names) part.proto.add_output()->set_name(name);
  tidy(part);
  const std::vector<Tensor> values = runtime.open(encode_model(part, /*optimize=*/false))->run({}, names);
  for (size_t i = 0; i < names.size(); ++i) {
    const at::ScalarType type = values.at(i).scalar_type();
    if (type != at::kFloat && type != at::kHalf) continue;
    views_[names[i]] = {names[i], type == at::kFloat ? TensorProto::FLOAT : TensorProto::FLOAT16};
    tensors_[{names[i], false}] = values[i];
  }
}

Tensor Weights::floats(const Name& name, bool transposed) const {
  const auto found = views_.find(name);
  if (found == views_.end()) return {};
  const View& view = found->second;
  Tensor& plain = tensors_[{view.root, false}];
  if (!plain.defined()) plain = stored(view.root);
  if (view.transposed == transposed || plain.dim() != 2) return plain;
  Tensor& turned = tensors_[{view.root, true}];
  if (!turned.defined()) turned = plain.t();
  return turned;
}

Tensor Weights::stored(const Name& name) const {
  const auto found = graph_.constants.find(name);
  return found == graph_.constants.end() ? Tensor() : found->second.load();
}

}  // namespace wrapq::exporting
