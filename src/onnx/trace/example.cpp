#include <ATen/ops/arange.h>

#include <algorithm>

#include "onnx/trace/models.h"
#include "onnx/trace/tracer.h"
#include "wrapq/core/error.h"

namespace wrapq::exporting {
namespace {

constexpr const char* kBatchDim = "batch_size";

/// The example's tensors with their names in the file: `input`, or `input_0` and so on, and each keyword.
std::vector<std::pair<Name, Tensor*>> named_inputs(Batch& batch) {
  std::vector<std::pair<Name, Tensor*>> inputs;
  for (size_t index = 0; index < batch.args.size(); ++index) {
    inputs.emplace_back(batch.args.size() == 1 ? "input" : fmt::format("input_{}", index),
                        &batch.args[index]);
  }
  for (auto& [name, tensor] : batch.kwargs) inputs.emplace_back(name, &tensor);
  std::erase_if(inputs, [](const auto& input) { return !input.second->defined(); });
  return inputs;
}

/// The first axis of the main input, or 0 if it has none. Keywords have no order, so there rank decides.
int64_t example_batch_size(Batch example) {
  const auto inputs = named_inputs(example);
  if (inputs.empty()) fail("export_onnx: the example holds no tensor. Pass the arguments of one call.");
  const auto rank = [](const auto& input) { return input.second->dim(); };
  const Tensor& main = *(example.args.empty() ? std::ranges::max(inputs, {}, rank) : inputs.front()).second;
  return main.dim() > 0 ? main.size(0) : 0;
}

at::ScalarType float_type_of(Batch batch) {
  for (const auto& [name, tensor] : named_inputs(batch)) {
    if (tensor->is_floating_point()) return tensor->scalar_type();
  }
  return at::kFloat;
}

/// Traces `batch` as it is, or with a dynamic batch axis and its rows cut or repeated to make `rows`.
Graph trace_batch(Model& model, Batch batch, std::optional<int64_t> rows) {
  const int64_t size = example_batch_size(batch);
  Tracer tracer(rows ? Shapes::dynamic : Shapes::fixed, float_type_of(batch));
  for (auto& [name, tensor] : named_inputs(batch)) {
    std::vector<Dim> dims(tensor->sizes().begin(), tensor->sizes().end());
    if (rows && tensor->dim() > 0 && tensor->size(0) == size) {
      *tensor =
          tensor->index_select(0, at::arange(*rows, tensor->options().dtype(at::kLong)).remainder(size));
      dims[0] = kBatchDim;
    }
    *tensor = tracer.input(name, *tensor, dims);
  }
  std::vector<Tensor> outputs;
  tracer.record([&] { outputs = model.run(batch); });
  if (outputs.empty())
    fail("export_onnx: the model returned no float tensor, so there is nothing to export.");
  for (size_t index = 0; index < outputs.size(); ++index) {
    const auto sizes = outputs[index].sizes();
    tracer.output(outputs.size() == 1 ? "output" : fmt::format("output_{}", index), outputs[index],
                  {sizes.begin(), sizes.end()});
  }
  return std::move(tracer.graph());
}

bool same_constant(const Constant& first, const Constant& second) {
  if (first.type != second.type || first.dims != second.dims) return false;
  const auto values = first.load();
  const auto others = second.load();
  return (values.is_alias_of(others) && values.is_set_to(others)) || values.equal(others);
}

bool same_computation(const Graph& first, const Graph& second) {
  const auto same_node = [](const Node& a, const Node& b) {
    return a.SerializeAsString() == b.SerializeAsString();
  };
  const auto same_entry = [](const auto& a, const auto& b) {
    return a.first == b.first && same_constant(a.second, b.second);
  };
  return std::ranges::equal(first.proto.node(), second.proto.node(), same_node) &&
         std::ranges::equal(first.constants, second.constants, same_entry);
}

/// Makes dynamic each output axis whose size differs in `other`, a trace of `other_rows` in place of `rows`.
void free_output_axes(Graph& graph, int64_t rows, const Graph& other, int64_t other_rows) {
  for (int index = 0; index < graph.proto.output_size(); ++index) {
    auto& output = *graph.proto.mutable_output(index);
    auto& shape = *output.mutable_type()->mutable_tensor_type()->mutable_shape();
    for (int axis = 0; axis < shape.dim_size(); ++axis) {
      const int64_t size = shape.dim(axis).dim_value();
      const int64_t other_size = other.proto.output(index).type().tensor_type().shape().dim(axis).dim_value();
      if (size == other_size) continue;
      const bool is_batch = size == rows && other_size == other_rows;
      shape.mutable_dim(axis)->set_dim_param(is_batch ? kBatchDim
                                                      : fmt::format("{}_{}", output.name(), axis));
    }
  }
}

std::optional<Graph> trace_other_size(Model& model, const Batch& example, int64_t rows) {
  try {
    return trace_batch(model, example, rows);
  } catch (const std::exception&) {
    // The model ran on the example itself, so it is one that takes only that size.
    return std::nullopt;
  }
}

}  // namespace

Graph trace_example(Model& model, const Batch& example) {
  if (const int64_t rows = example_batch_size(example); rows > 0) {
    // Far enough from `rows` that a size made from it, such as a half, differs too.
    const int64_t other_rows = rows > 4 ? rows / 2 : 2 * rows + 3;
    auto graph = trace_batch(model, example, rows);
    if (const auto other = trace_other_size(model, example, other_rows);
        other && same_computation(graph, *other)) {
      free_output_axes(graph, rows, *other, other_rows);
      return graph;
    }
  }
  return trace_batch(model, example, std::nullopt);
}

}  // namespace wrapq::exporting
