#include "onnx/file/reader.h"

#include <onnx/inliner/inliner.h>

#include <fstream>
#include <limits>

#include "onnx/file/normalize.h"
#include "onnx/file/opsets.h"
#include "wrapq/core/error.h"
#include "wrapq/core/files.h"
#include "wrapq/core/target.h"

namespace wrapq::exporting {
namespace {

onnx::ModelProto parse_model(const std::filesystem::path& path) {
  const uint64_t size = regular_file_size(path);
  if (size > std::numeric_limits<int32_t>::max()) {
    fail("'{}' has {} bytes, and no ONNX file can pass 2 GB. Save the model with external data.",
         path.string(), size);
  }
  refuse_lfs_pointer(path);
  std::ifstream stream(path, std::ios::binary);
  if (!stream) fail("cannot read '{}': {}.", path.string(), std::generic_category().message(errno));
  onnx::ModelProto model;
  if (!model.ParseFromIstream(&stream) || !model.has_graph() || model.graph().output().empty())
    fail("'{}' is not an ONNX model, or is cut short. Check the path, or download it again.", path.string());
  return model;
}

}  // namespace

void refuse_lfs_pointer(const std::filesystem::path& path) {
  constexpr uint64_t kLongestPointer = 1024;
  if (regular_file_size(path) > kLongestPointer) return;
  if (read_text(path, kLongestPointer).starts_with("version https://git-lfs"))
    fail("'{}' is only a Git LFS pointer. Fetch the file with 'git lfs pull'.", path.string());
}

Source read_model(const std::filesystem::path& path, int64_t least_opset) {
  onnx::ModelProto model = parse_model(path);
  Source source;
  try {
    if (!model.functions().empty()) onnx::inliner::InlineLocalFunctions(model, /*convert_version=*/true);
    source.graph.proto.Swap(model.mutable_graph());
    model.clear_graph();
    model.clear_training_info();
    for (auto& opset : *model.mutable_opset_import()) {
      if (opset.domain() == "ai.onnx") opset.set_domain("");
    }
    source.graph.header = std::move(model);
    StoredTensors tensors(path);
    normalize(source.graph, tensors);
    if (least_opset > 0) bound_opset(source.graph, least_opset, Target::named("onnxruntime").newest_opset);
    source.files = tensors.files;
  } catch (const std::exception& error) {
    const std::string_view message = error.what();
    fail("'{}': {}", path.string(), message.substr(0, message.find('\n')));
  }
  return source;
}

}  // namespace wrapq::exporting
