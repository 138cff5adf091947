#pragma once

#include "onnx/file/contents.h"
#include "onnx/inspect/stripping.h"
#include "wrapq/onnx/inspect.h"

namespace wrapq::exporting {

/// A quantized file as the float model that it stands for, and the roundings in that.
struct Survey {
  explicit Survey(const std::filesystem::path& path);

  /// Null for a node that is no layer, or only mixes channels for the layer that follows.
  const FileLayer* layer_at(const Node* node) const;
  const Rounding* weight_of(const FileLayer& layer) const;
  const Rounding* input_of(const FileLayer& layer) const;
  /// The nodes that compute with `value`, past those that only move it, each with the input that it is.
  std::vector<std::pair<const Node*, int>> uses_of(const Name& value) const;
  /// The op that a node has in the file.
  const std::string& file_op(const Node& node) const;
  QuantizedTensor describe(const Rounding& rounding) const;

  Roundings roundings;
  std::unique_ptr<OnnxModel> model;
  const Parts& parts;

 private:
  std::unordered_set<const Node*> mixes_;
  std::unordered_map<const Rounding*, std::string> constant_kinds_;
};

/// What made an activation, such as "LayerNorm outputs".
std::string origin_of(const Survey& survey, const Name& value);
/// Whether the node multiplies attention's probabilities by its values.
bool is_attention_output(const Survey& survey, const Node* node);

/// By target.
std::map<std::string, std::vector<std::string>> find_problems(const Survey& survey);

/// ONNX's name for the type of the codes.
std::string type_name(const Rounding& rounding);
/// wrapq's, or empty if it has none.
std::string format_name(const Rounding& rounding);

}  // namespace wrapq::exporting
