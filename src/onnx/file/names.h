#pragma once

#include <unordered_set>

#include "onnx/nodes.h"

namespace wrapq::exporting {

/// A node's name with each `/` read as a dot.
std::string dotted_name(const Node& node);

/// Gives nodes the dotted names that their quantizers stand under, each name once.
class ModuleNames {
 public:
  /// That of the module which the exporter says the node came from, else its own.
  std::string for_layer(const Node& node);
  /// The same, followed by the op.
  std::string for_op(const Node& node);
  /// `name`, numbered if it has been given.
  std::string claim(const std::string& name);

 private:
  std::unordered_set<std::string> taken_;
  std::unordered_map<std::string, int> repeats_;
};

}  // namespace wrapq::exporting
