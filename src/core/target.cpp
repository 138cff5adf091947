#include "wrapq/core/target.h"

#include <array>

#include "wrapq/core/error.h"

namespace wrapq {

const Target& Target::named(std::string_view name) {
  static const std::array<Target, 4> targets{
      Target{.name = "onnxruntime",
             .asymmetric = true,
             .negative_scales = true,
             .wide_integers = true,
             .integer_convolution_output = true,
             .saturating_products = true,
             .weight_only_block = 32,
             .requantizes = true,
             .reads_codes = true,
             .newest_opset = 27},
      Target{.name = "tensorrt", .rounds_skip_inputs = true, .float16_scales = true, .has_few_forms = true},
      // Transformers.js 3 runs on ONNX Runtime 1.21.
      Target{.name = "transformers.js",
             .asymmetric = true,
             .negative_scales = true,
             .wide_integers = true,
             .integer_convolution_output = true,
             .saturating_products = true,
             .requantizes = true,
             .reads_codes = true,
             .packs_weights = true,
             .newest_opset = 22},
      Target{.name = "compressed-tensors", .asymmetric = true, .keeps_architecture = true},
  };
  std::vector<std::string> names;
  for (const Target& target : targets) {
    if (target.name == name) return target;
    names.push_back(target.name);
  }
  fail("there is no target '{}'. The targets are {}.", name, nearest_names(name, names));
}

}  // namespace wrapq
