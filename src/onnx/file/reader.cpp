#include "onnx/file/reader.h"

#include <onnx/inliner/inliner.h>

#include <fstream>
#include <limits>
#include <map>
#include <set>

#include "onnx/file/normalize.h"
#include "onnx/file/opsets.h"
#include "onnx/file/signatures.h"
#include "wrapq/core/error.h"
#include "wrapq/core/files.h"
#include "wrapq/core/target.h"

namespace wrapq::exporting {
namespace {

constexpr int64_t kMostNodes = 2'000'000;
constexpr int kDeepestCalls = 64;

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

/// The nodes that the graph has once its functions are inlined, or more than `kMostNodes`.
class InlinedSize {
 public:
  explicit InlinedSize(const onnx::ModelProto& model) {
    for (const auto& function : model.functions())
      functions_[{function.domain(), function.name(), function.overload()}] = &function;
  }

  int64_t of(const Nodes& nodes, int depth = 0) {
    if (depth > kDeepestCalls) fail("its functions call each other more than {} deep.", kDeepestCalls);
    int64_t count = 0;
    for_each_node(nodes, [&](const Node& node) {
      const auto called = functions_.find({node.domain(), node.op_type(), node.overload()});
      if (called != functions_.end() && !sizes_.contains(called->second))
        sizes_[called->second] = of(called->second->node(), depth + 1);
      count += called == functions_.end() ? 1 : 1 + sizes_[called->second];
    });
    return std::min(count, kMostNodes + 1);
  }

 private:
  std::map<std::tuple<std::string, std::string, std::string>, const onnx::FunctionProto*> functions_;
  std::map<const onnx::FunctionProto*, int64_t> sizes_;
};

void check_size(const onnx::ModelProto& model) {
  if (InlinedSize(model).of(model.graph().node()) > kMostNodes)
    fail("it has more than {} nodes, with those of its functions.", kMostNodes);
}

void inline_functions(onnx::ModelProto& model) {
  // ONNX's inliner leaves behind the opsets that only a function imports.
  std::set<std::string> imported;
  for (const auto& opset : model.opset_import()) imported.insert(opset.domain());
  for (const auto& function : model.functions()) {
    for (const auto& opset : function.opset_import()) {
      if (imported.insert(opset.domain()).second) *model.add_opset_import() = opset;
    }
  }
  onnx::inliner::InlineLocalFunctions(model, /*convert_version=*/true);
  if (model.functions().empty()) return;
  fail("its function '{}' imports another version of an opset than the model does, so it cannot be inlined.",
       model.functions(0).name());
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
    check_size(model);
    if (!model.functions().empty()) inline_functions(model);
    source.graph.proto.Swap(model.mutable_graph());
    model.clear_graph();
    model.clear_training_info();
    for (auto& opset : *model.mutable_opset_import()) {
      if (opset.domain() == "ai.onnx") opset.set_domain("");
    }
    source.graph.header = std::move(model);
    StoredTensors tensors(path);
    normalize(source.graph, tensors);
    check_signatures(source.graph);
    if (least_opset > 0) bound_opset(source.graph, least_opset, Target::named("onnxruntime").newest_opset);
    source.files = tensors.files;
  } catch (const std::exception& error) {
    const std::string_view message = error.what();
    fail("'{}': {}", path.string(), message.substr(0, message.find('\n')));
  }
  return source;
}

}  // namespace wrapq::exporting
