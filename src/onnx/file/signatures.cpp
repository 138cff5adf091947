#include "onnx/file/signatures.h"

#include <onnx/defs/schema.h>

#include <algorithm>

#include "onnx/file/opsets.h"
#include "wrapq/core/error.h"

namespace wrapq::exporting {
namespace {

using onnx::OpSchema;

template <class Names>
bool fits_formals(const Names& names, const std::vector<OpSchema::FormalParameter>& formals, int least,
                  int most) {
  if (names.size() < least || names.size() > most) return false;
  for (int i = 0; i < names.size(); ++i) {
    const auto& formal = formals[std::min(static_cast<size_t>(i), formals.size() - 1)];
    if (names[i].empty() && formal.GetOption() == OpSchema::Single) return false;
  }
  return true;
}

// OpSchema::Verify would also refuse deprecated ops, which runtimes still run.
void check_signature(const Node& node, const OpSchema& schema) {
  if (!fits_formals(node.input(), schema.inputs(), schema.min_input(), schema.max_input()) ||
      !fits_formals(node.output(), schema.outputs(), schema.min_output(), schema.max_output()))
    fail("the node '{}' does not have the inputs and outputs of a {}.", node.name(), node.op_type());
  for (const auto& [name, formal] : schema.attributes()) {
    const auto* given = find_attribute(node, name);
    if (given == nullptr ? formal.required : given->type() != formal.type)
      fail("the node '{}' lacks the attribute '{}' of a {}, or has another type there.", node.name(), name,
           node.op_type());
  }
}

}  // namespace

void check_signatures(const Graph& graph) {
  const auto opset = static_cast<int>(std::clamp<int64_t>(opset_of(graph.header), 0, INT32_MAX));
  for_each_node(graph.proto.node(), [&](const Node& node) {
    if (!node.domain().empty()) return;
    if (opset == 0) fail("it imports no version of ONNX's standard ops, and has a {}.", node.op_type());
    // ONNX Runtime had some ops before the standard did.
    const OpSchema* own = onnx::OpSchemaRegistry::Schema(node.op_type(), opset);
    if (const OpSchema* schema = own != nullptr ? own : onnx::OpSchemaRegistry::Schema(node.op_type()))
      check_signature(node, *schema);
  });
}

}  // namespace wrapq::exporting
