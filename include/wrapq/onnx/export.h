#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "wrapq/wrappers/module_model.h"

namespace wrapq {

struct ExportOptions {
  /// The arguments of one call. A text model or an ONNX file needs none.
  std::optional<Batch> example;
  /// For a text model: write fixed shapes, for one sequence of this many tokens and no past.
  std::optional<int64_t> length;
  Progress progress;
  /// The weights of a larger model go to a second file. The default is the most that Protobuf can read.
  int64_t max_file_bytes = 2'147'483'647;
  /// In place of an example: an ONNX file of the forward, in which a node `Layer` or `Site` of the domain
  /// `wrapq` stands for the part that its attribute `name` names. Python makes one with torch.onnx.export.
  std::optional<std::filesystem::path> outline;
};

struct ExportResult {
  /// The model, and then its external data if it has any.
  std::vector<std::filesystem::path> files;
  int64_t bytes = 0;
  /// How many constants, such as masks, were brought within the range of float16.
  int64_t clamped = 0;
};

/// Throws if a prepared model's specs, or the fixed `length`, would be refused. No calibration is then
/// wasted.
WRAPQ_API void check_exportable(Model& model, std::optional<int64_t> length = {});

/// Writes a converted model as QDQ ONNX for its recipe's target, or an unprepared one as float32.
WRAPQ_API ExportResult export_onnx(Model& model, const std::filesystem::path& path,
                                   const ExportOptions& options = {});

template <ModuleHandle Handle>
ExportResult export_onnx(const Handle& module, const std::filesystem::path& path,
                         const ExportOptions& options = {}) {
  auto model = as_model(module);
  return export_onnx(model, path, options);
}

template <ModuleHandle Handle>
ExportResult export_onnx(const Handle& module, const std::filesystem::path& path, const Tensor& example) {
  return export_onnx(module, path, ExportOptions{.example = Batch(example)});
}

}  // namespace wrapq
