#pragma once

#include "onnx/file/parts.h"

namespace wrapq::exporting {

/// The file's graph with what steps did to it, and a marker at each site that rounds. Layers that are
/// neither rounded nor transformed stay as the file had them.
Graph marked_file(const Parts& parts, const Target& target);

}  // namespace wrapq::exporting
