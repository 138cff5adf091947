#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "wrapq/onnx/model.h"

namespace wrapq {

/// One tensor that a file rounds, however many Quantize and Dequantize nodes it has.
struct WRAPQ_API QuantizedTensor {
  /// Its type and granularity, such as "INT8 per channel".
  std::string form() const;

  std::string name;
  /// What it sits on, such as "weights" or "LayerNorm outputs".
  std::string kind;
  /// As ONNX names it.
  std::string type;
  Granularity granularity = Granularity::tensor;
  int64_t group_size = 0;
  bool symmetric = true;
  bool dynamic = false;
  /// Float32 and flat. Undefined where the file computes it.
  Tensor scale;
};

/// How an ONNX file from any tool is quantized.
struct WRAPQ_API Inspection {
  /// How many tensors there are of each kind, from the most on.
  std::vector<std::pair<std::string, int64_t>> groups() const;
  /// The same in words: "72 weights, 24 LayerNorm outputs".
  std::string summary() const;
  std::string to_string() const;
  std::string to_json() const;

  std::string producer;
  int64_t opset = 0;
  int64_t quantize_nodes = 0;
  int64_t dequantize_nodes = 0;
  std::vector<QuantizedTensor> tensors;
  /// The weighted nodes whose weight is float.
  std::vector<std::string> float_layers;
  /// By target: what will not load there, or not run on a quantized kernel.
  std::map<std::string, std::vector<std::string>> problems;
  /// What wrapq wrote into the file, such as `wrapq.recipe`.
  std::map<std::string, std::string> metadata;
};

WRAPQ_API Inspection inspect(const std::filesystem::path& path);

/// What differs between two files of one network. Nodes are matched by where they stand, not by name.
struct WRAPQ_API FileDiff {
  struct Difference {
    std::string place;
    std::string first;
    std::string second;
  };
  struct ScaleDifference {
    std::string place;
    /// The second file's over the first's, for the channel where they differ most.
    double ratio = 1;
  };

  bool same_layout() const { return layout.empty(); }
  std::string to_string() const;
  std::string to_json() const;

  /// Which weights and activations are rounded, to how many bits, and with how many scales.
  std::vector<Difference> layout;
  /// What changes no grid of those: signed or unsigned types, and whether biases and gains are rounded.
  std::vector<Difference> forms;
  /// From the largest on.
  std::vector<ScaleDifference> scales;
  /// The places that both round alike.
  int64_t matched = 0;
};

WRAPQ_API FileDiff diff(const std::filesystem::path& first, const std::filesystem::path& second);

struct WRAPQ_API RecoveredRecipe {
  struct ObserverFit {
    std::string observer;
    std::map<std::string, double> options;
    /// How far its scales are from the file's: the mean relative difference, each counted up to a half.
    double error = 0;
  };

  std::string to_string() const;
  std::string to_json() const;

  /// With the best observer, if they were ranked.
  Recipe recipe;
  /// Where the recipe's layout is not the file's.
  std::vector<std::string> unreproduced;
  /// From the best on.
  std::vector<ObserverFit> observers;
};

/// The recipe that gives the layout of any tool's file.
WRAPQ_API RecoveredRecipe recover_recipe(const std::filesystem::path& path);
/// The same, with the observers ranked by how well they explain the file's scales on `data`.
WRAPQ_API RecoveredRecipe recover_recipe(const std::filesystem::path& path, const OnnxModel& float_model,
                                         const BatchSource& data, const Progress& progress = {});

}  // namespace wrapq
