// Traces the kernels in a runtime's profile back to layers.
#include "onnx/file/contents.h"
#include "onnx/file/feeds.h"
#include "onnx/tidy.h"
#include "onnx/writer.h"

namespace wrapq {

using exporting::Node;

std::vector<OnnxModel::LayerTime> OnnxModel::profile(const Batch& batch) {
  const exporting::Parts& parts = contents_->parts();
  std::unordered_map<std::string, LayerTime> by_name;
  LayerTime latest;
  for (const Node* node : parts.index.nodes) {
    const exporting::FileLayer* found = parts.layer_at(node);
    if (found != nullptr) latest.layer = found->layer.name;
    by_name[node->name()] = by_name[node->output(0)] = {latest.layer, found != nullptr};
  }
  exporting::Graph graph = parts.graph;
  tidy(graph);
  std::vector<LayerTime> times;
  for (KernelTime& kernel : contents_->runtime->profile(encode_model(graph, /*optimize=*/true),
                                                        exporting::feeds_for(inputs(), batch))) {
    // A fused kernel is named after one of its nodes or outputs, with something added.
    std::string name = kernel.node;
    while (!name.empty() && !by_name.contains(name)) name.pop_back();
    LayerTime& time =
        times.emplace_back(name.empty() ? LayerTime{times.empty() ? "" : times.back().layer} : by_name[name]);
    time.is_layer |= kernel.op_type.ends_with("Conv") || kernel.op_type.ends_with("Gemm");
    time.kernel = std::move(kernel);
  }
  return times;
}

}  // namespace wrapq
