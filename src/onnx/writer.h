#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "onnx/graph.h"
#include "wrapq/core/model.h"
#include "wrapq/onnx/runtime.h"

namespace wrapq::exporting {

EncodedModel encode_model(const Graph& graph, bool optimize);

/// Where `write_model` puts external data.
std::filesystem::path data_path_for(const std::filesystem::path& model);

/// Writes `graph` with one constant in memory at a time. If the file would pass `max_file_bytes`, the large
/// constants go to a second one. Returns the paths written.
std::vector<std::filesystem::path> write_model(const Graph& graph,
                                               const std::map<std::string, std::string>& metadata,
                                               const std::filesystem::path& path, int64_t max_file_bytes,
                                               const Progress& progress);

}  // namespace wrapq::exporting
