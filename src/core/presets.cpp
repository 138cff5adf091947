#include "wrapq/core/presets.h"

#include <array>

#include "core/names.h"
#include "wrapq/core/target.h"

namespace wrapq {
namespace {

enum class Preset : std::uint8_t { w8a8, w8a16, w4a16, w4a8, npu, fp8 };
constexpr std::array<std::string_view, 6> kPresetNames{"w8a8", "w8a16", "w4a16", "w4a8", "npu", "fp8"};

Spec integer_activations(int bits, const Target& target) {
  return {.format = fmt::format("{}int{}", target.asymmetric ? "u" : "", bits)};
}

}  // namespace

std::vector<std::string> Recipe::presets() { return {kPresetNames.begin(), kPresetNames.end()}; }

Recipe::Recipe(const std::string& preset, const std::string& target)
    : preset(preset), target(target), weights(Spec{"int8"}), tables(Spec{"int8"}) {
  const Target& runtime = Target::named(target);
  const Spec four_bits{.format = "int4", .granularity = Granularity::group};
  steps = {"rotate", "equalize", "smooth", "hadamard", "gptq", "correct_bias", "promote"};
  switch (enum_named<Preset>("preset", kPresetNames, preset)) {
    case Preset::w8a8:
      inputs = integer_activations(8, runtime);
      break;
    case Preset::w8a16:
      inputs = integer_activations(16, runtime);
      steps.pop_back();
      break;
    case Preset::w4a16:
      weights = four_bits;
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
  }
}

Recipe with_target(Recipe recipe, const std::string& target) {
  const Recipe before(recipe.preset, recipe.target);
  const Recipe after(recipe.preset, target);
  for (const auto field :
       {&Recipe::weights, &Recipe::tables, &Recipe::inputs, &Recipe::activations, &Recipe::kv_cache}) {
    std::optional<Spec>& spec = recipe.*field;
    if (spec && before.*field && after.*field && spec->format == (before.*field)->format)
      spec->format = (after.*field)->format;
  }
  recipe.target = target;
  return recipe;
}

}  // namespace wrapq
