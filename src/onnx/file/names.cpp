#include "onnx/file/names.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

namespace wrapq::exporting {
namespace {

struct Origin {
  std::string module;
  std::string op;
};

/// torch.onnx.export lists the modules around a node, and then the op, as a Python list of strings.
std::vector<std::string> scopes_of(const Node& node) {
  std::vector<std::string> scopes;
  for (const auto& entry : node.metadata_props()) {
    if (entry.key() != "pkg.torch.onnx.name_scopes") continue;
    std::istringstream text(entry.value());
    for (std::string gap, quoted; std::getline(text, gap, '\'') && std::getline(text, quoted, '\'');)
      scopes.push_back(quoted);
  }
  return scopes;
}

std::string dotted(std::string path) {
  std::ranges::replace(path, '/', '.');
  return path.erase(0, path.find_first_not_of('.'));
}

Origin origin_of(const Node& node) {
  if (const auto scopes = scopes_of(node); scopes.size() >= 2)
    return {scopes[scopes.size() - 2], scopes.back()};
  const size_t slash = node.name().rfind('/');
  if (slash == std::string::npos) return {"", node.name()};
  return {dotted(node.name().substr(0, slash)), node.name().substr(slash + 1)};
}

}  // namespace

std::string dotted_name(const Node& node) { return dotted(node.name()); }

std::string ModuleNames::for_layer(const Node& node) {
  std::string module = origin_of(node).module;
  // A convolution that the exporter merged with its batch norm has the norm's scope, and its own weight.
  if (const Name& weight = input_of(node, 1);
      is_op(&node, {"Conv"}) && !scopes_of(node).empty() && weight.ends_with(".weight"))
    module = weight.substr(0, weight.rfind('.'));
  return module.empty() || taken_.contains(module) ? for_op(node) : claim(module);
}

std::string ModuleNames::for_op(const Node& node) {
  const Origin origin = origin_of(node);
  const std::string& op = origin.op.empty() ? node.op_type() : origin.op;
  return claim(origin.module.empty() ? op : origin.module + "." + op);
}

std::string ModuleNames::claim(const std::string& name) {
  std::string free = name;
  while (!taken_.insert(free).second) free = fmt::format("{}_{}", name, ++repeats_[name]);
  return free;
}

}  // namespace wrapq::exporting
