#include <array>

#include "core/names.h"
#include "wrapq/core/recipe.h"
#include "wrapq/core/target.h"

namespace wrapq {
namespace {

enum class Preset : std::uint8_t { w8a8, w8a16, w4a16 };
constexpr std::array<std::string_view, 3> kPresetNames{"w8a8", "w8a16", "w4a16"};

Spec integer_activations(int bits, const Target& target) {
  return {.format = fmt::format("{}int{}", target.asymmetric ? "u" : "", bits)};
}

}  // namespace

std::vector<std::string> Recipe::presets() { return {kPresetNames.begin(), kPresetNames.end()}; }

Recipe::Recipe(const std::string& preset, const std::string& target)
    : preset(preset), target(target), weights(Spec{"int8"}), tables(Spec{"int8"}) {
  const Target& runtime = Target::named(target);
  switch (enum_named<Preset>("preset", kPresetNames, preset)) {
    case Preset::w8a8:
      inputs = integer_activations(8, runtime);
      break;
    case Preset::w8a16:
      inputs = integer_activations(16, runtime);
      break;
    case Preset::w4a16:
      weights = Spec{.format = "int4", .granularity = Granularity::group};
      break;
  }
}

}  // namespace wrapq
