#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "wrapq/core/spec.h"

namespace wrapq {

/// Which activations are quantized: the inputs of weighted layers, also attention's operands, or all.
enum class Placement : std::uint8_t { matmuls, attention, everything };

WRAPQ_API std::string placement_name(Placement placement);
WRAPQ_API Placement placement_named(std::string_view name);

/// What to quantize and how. An unset spec leaves those tensors in float.
struct WRAPQ_API Recipe {
  /// With no target, the preset's own.
  explicit Recipe(const std::string& preset = "w8a8", const std::string& target = "");
  static std::vector<std::string> presets();

  /// Versioned JSON. Unknown keys are refused.
  std::string to_json() const;
  static Recipe from_json(const std::string& text);
  /// Throws if a spec, a step or the target is unknown or unfit.
  void validate() const;
  bool operator==(const Recipe&) const = default;

  std::string preset;
  std::string target;
  Placement placement = Placement::matmuls;
  std::optional<Spec> weights;
  /// Embeddings and a language model's head; also convolutions, when `weights` has groups.
  std::optional<Spec> tables;
  /// The inputs of weighted layers.
  std::optional<Spec> inputs;
  /// The other activations that the placement covers. Unset: as `inputs`.
  std::optional<Spec> activations;
  /// Keys and values, under any placement. Unset: as the placement says.
  std::optional<Spec> kv_cache;
  std::vector<std::string> steps;
  /// Steps learn from at most this many samples, the first. All samples set the ranges.
  int64_t step_samples = 256;
  /// A language model writes this many more for the steps, each going on from a piece of the data.
  int64_t written_samples = 0;
  /// The steps run if `calibrate` is given data, and the model can be converted without.
  bool optional_steps = false;
  /// Export stores all other weights in float16, and computes in it wherever that is safe.
  bool float16 = false;
  /// ONNX op types whose nodes get neither 8 bits nor float16.
  std::vector<std::string> skip_ops;
  /// MatMulNBits's attribute of that name, from 1 to 4. 0 leaves it out.
  int64_t accuracy_level = 0;
  /// Globs on the name of a quantizer or of any module above it. `*` crosses dots, and a leading `<Name>`
  /// stands for any module of that class.
  std::vector<std::string> skip;
  /// Globs as in `skip`, each with the spec for what it matches. The last match wins.
  std::vector<std::pair<std::string, Spec>> overrides;
};

}  // namespace wrapq
