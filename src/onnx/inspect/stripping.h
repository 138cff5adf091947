#pragma once

#include <deque>
#include <map>

#include "onnx/graph.h"

namespace wrapq::exporting {

/// How a file rounds one tensor.
struct Rounding {
  bool is_symmetric() const;
  bool has_same_grid(const Rounding& other) const;

  /// In the stripped graph.
  Name value;
  DataType type = onnx::TensorProto::UINT8;
  /// Flat, and undefined where the file gives no constant. Zero points are int32.
  Tensor scale;
  Tensor zero_point;
  Granularity granularity = Granularity::tensor;
  int64_t group_size = 0;
  bool dynamic = false;
  bool float16_scale = false;
  bool fp8_scale = false;
  /// A 4-bit float that ONNX has no type for.
  bool is_nf4 = false;
  /// The most nodes that read one of its Dequantize nodes.
  size_t most_readers = 0;
};

/// What was taken out of a quantized graph to leave the float one that it stands for.
struct Roundings {
  /// How a node's input is rounded, or null.
  const Rounding* at(const Node& node, int input) const;

  std::deque<Rounding> tensors;
  /// By node name and input. A tensor stays rounded through ops that only move its values.
  std::map<std::pair<std::string, int>, const Rounding*> reads;
  /// The op types that nodes had in the file, where they changed.
  std::unordered_map<std::string, std::string> file_ops;
  /// The nodes whose first input comes through a Sum of one term, which no optimizer looks through.
  std::unordered_set<std::string> fenced;
  int64_t quantize_nodes = 0;
  int64_t dequantize_nodes = 0;
};

/// Removes Quantize and Dequantize nodes, and gives integer ops their float forms. A weight's codes stand in
/// for its values, so the result can be analysed but not run.
Roundings strip_quantization(Graph& graph);

}  // namespace wrapq::exporting
