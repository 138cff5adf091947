#pragma once

#include <filesystem>

#include "onnx/graph.h"

namespace wrapq::exporting {

struct Source {
  /// In the form that `normalize` gives.
  Graph graph;
  /// The model's, and then those of its external data.
  std::vector<std::filesystem::path> files;
};

/// Reads a model, and with a `least_opset` brings it between that and the newest that runs. Its errors name
/// the file.
Source read_model(const std::filesystem::path& path, int64_t least_opset = 0);

/// Throws if the file is what Git leaves in place of one that it has not fetched.
void refuse_lfs_pointer(const std::filesystem::path& path);

}  // namespace wrapq::exporting
