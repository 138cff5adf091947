#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "wrapq/kernels/api.h"

namespace wrapq {

/// What a runtime needs and does. Placement, simulation and lowering all read this one table.
struct WRAPQ_API Target {
  std::string name;
  /// Takes zero points and unsigned types. Its integer kernels then want uint8 activations.
  bool asymmetric = false;
  /// Takes group scales below zero.
  bool negative_scales = false;
  /// Takes integers of more than 8 bits.
  bool wide_integers = false;
  /// Its integer convolution needs a quantized output and an int32 bias.
  bool integer_convolution_output = false;
  /// On x86 without VNNI it adds two neighbouring uint8 x int8 products in 16 bits, so weights are bounded.
  bool saturating_products = false;
  /// When only a Linear's weight is quantized, it rounds the input to int8 in blocks: of the weight's group
  /// size, or else of this many elements. 0 if it does not.
  int64_t weight_only_block = 0;
  /// Its optimizer rounds tensors next to a Q/DQ pair in ways of its own, so export must fence those off.
  bool requantizes = false;
  /// Ordinary ops, such as Gather and Transpose, may read a weight's codes.
  bool reads_codes = false;
  /// It merges a residual sum into the convolution before it if the other term is quantized.
  bool rounds_skip_inputs = false;
  /// Its kernels take float16 scales.
  bool float16_scales = false;
  /// It is given ONNX Runtime's own products for 4-bit weights, and makes floats of other weights that
  /// meet float inputs once, as it loads them.
  bool packs_weights = false;
  /// Its FP8 is E4M3, and its int4 weights come in whole groups of 64 or 128.
  bool has_few_forms = false;
  /// It loads tensors into a language model's own code. So only Linear layers are rounded, and no operation
  /// or bias can be added.
  bool keeps_architecture = false;
  /// The newest opset that it loads, or 0 if that is not known.
  int64_t newest_opset = 0;

  /// "onnxruntime", "tensorrt", "transformers.js" or "compressed-tensors".
  static const Target& named(std::string_view name);
};

}  // namespace wrapq
