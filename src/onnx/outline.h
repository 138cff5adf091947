#pragma once

#include <filesystem>

#include "onnx/graph.h"
#include "wrapq/core/model.h"

namespace wrapq::exporting {

/// Reads an outline of `model`, and puts its layers and markers in place of the nodes that stand for them.
Graph marked_outline(Model& model, const std::filesystem::path& path);

}  // namespace wrapq::exporting
