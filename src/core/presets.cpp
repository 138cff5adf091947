#include "wrapq/core/presets.h"

#include <algorithm>
#include <array>

#include "core/names.h"
#include "wrapq/core/target.h"

namespace wrapq {
namespace {

enum class Preset : std::uint8_t {
  w8a8,
  w8a16,
  w4a16,
  w4a16_thorough,
  w4a8,
  npu,
  fp8,
  nvfp4,
  mxfp4,
  mxfp8,
  fp16,
  q8,
  int8,
  uint8,
  q4,
  q4f16,
  bnb4
};
constexpr std::array<std::string_view, 17> kPresetNames{
    "w8a8",  "w8a16", "w4a16", "w4a16_thorough", "w4a8",  "npu", "fp8",   "nvfp4", "mxfp4",
    "mxfp8", "fp16",  "q8",    "int8",           "uint8", "q4",  "q4f16", "bnb4"};

Preset preset_named(const std::string& name) { return enum_named<Preset>("preset", kPresetNames, name); }

/// From here on, presets are the modes of Transformers.js.
bool is_mode(Preset preset) { return preset >= Preset::fp16; }

std::string target_for(const std::string& preset, const std::string& given) {
  if (!given.empty()) return given;
  const Preset chosen = preset_named(preset);
  return is_mode(chosen) ? "transformers.js" : chosen >= Preset::nvfp4 ? "tensorrt" : "onnxruntime";
}

Spec integer_activations(int bits, const Target& target) {
  return {.format = fmt::format("{}int{}", target.asymmetric ? "u" : "", bits)};
}

}  // namespace

std::vector<std::string> Recipe::presets() { return {kPresetNames.begin(), kPresetNames.end()}; }

Recipe::Recipe(const std::string& preset, const std::string& target)
    : preset(preset), target(target_for(preset, target)), weights(Spec{"int8"}), tables(Spec{"int8"}) {
  const Target& runtime = Target::named(this->target);
  const Spec four_bits{.format = "int4", .granularity = Granularity::group};
  steps = {"rotate", "equalize", "smooth", "hadamard", "gptq", "correct_bias", "promote"};
  const Preset chosen = preset_named(preset);
  if (is_mode(chosen)) steps = {"smooth", "hadamard", "gptq", "correct_bias"};
  optional_steps = is_mode(chosen);
  float16 = chosen == Preset::fp16 || chosen == Preset::q4f16;
  switch (chosen) {
    case Preset::w8a8:
      inputs = integer_activations(8, runtime);
      break;
    case Preset::w8a16:
      inputs = integer_activations(16, runtime);
      steps.pop_back();
      break;
    case Preset::w4a16_thorough:
      steps.insert(std::ranges::find(steps, "gptq"), "weigh");
      written_samples = 256;
      [[fallthrough]];
    case Preset::w4a16:
      weights = four_bits;
      // Scales of half the size pay for twice as many groups, where the runtime widens them as it loads.
      weights->fp8_scale = runtime.requantizes && !runtime.packs_weights;
      steps.pop_back();
      break;
    case Preset::w4a8:
      weights = four_bits;
      inputs = integer_activations(8, runtime);
      break;
    case Preset::npu:
      placement = Placement::everything;
      inputs = kv_cache = integer_activations(8, runtime);
      activations = integer_activations(16, runtime);
      steps.pop_back();
      break;
    case Preset::fp8:
      weights = inputs = Spec{"fp8_e4m3"};
      break;
    case Preset::nvfp4:
    case Preset::mxfp4:
    case Preset::mxfp8:
      weights = chosen == Preset::nvfp4 ? Spec{.format = "fp4_e2m1", .group_size = 16, .fp8_scale = true}
                                        : Spec{.format = chosen == Preset::mxfp4 ? "fp4_e2m1" : "fp8_e4m3",
                                               .group_size = 32,
                                               .power_of_two = true};
      inputs = weights;
      inputs->dynamic = true;
      steps.pop_back();
      break;
    case Preset::fp16:
      weights = tables = std::nullopt;
      steps.clear();
      break;
    case Preset::uint8:
      weights = tables = Spec{"uint8"};
      [[fallthrough]];
    case Preset::q8:
    case Preset::int8:
      inputs = Spec{.format = "uint8", .dynamic = true};
      break;
    case Preset::q4:
    case Preset::q4f16:
      weights = Spec{.format = "int4", .group_size = 32, .searched = true};
      tables.reset();
      break;
    case Preset::bnb4:
      weights = Spec{.format = "nf4", .group_size = 64, .searched = true};
      tables.reset();
      break;
  }
}

Recipe with_target(Recipe recipe, const std::string& target) {
  const Recipe before(recipe.preset, recipe.target);
  const Recipe after(recipe.preset, target);
  for (const auto field :
       {&Recipe::weights, &Recipe::tables, &Recipe::inputs, &Recipe::activations, &Recipe::kv_cache}) {
    std::optional<Spec>& spec = recipe.*field;
    if (spec == before.*field) {
      spec = after.*field;
    } else if (spec && before.*field && after.*field && spec->format == (before.*field)->format) {
      spec->format = (after.*field)->format;
    }
  }
  recipe.target = target;
  return recipe;
}

}  // namespace wrapq
