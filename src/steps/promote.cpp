// Promotion: the few inputs that rounding harms most get 16 bits, or stay in float where the target has no
// kernel for 16.
#include <algorithm>
#include <map>

#include "wrapq/core/error.h"
#include "wrapq/core/step.h"

namespace wrapq {
namespace {

constexpr size_t kInputsForEachPromoted = 20;
/// A promoted layer runs slower, so its error must be this many times the typical input's.
constexpr double kLeastExcess = 3;

/// The wide spec that the recipe already asks of the target, if any.
std::optional<Spec> wide_spec(const Recipe& recipe) {
  const bool is_wide = recipe.activations && Format::named(recipe.activations->format).bits > 8;
  return is_wide && recipe.placement != Placement::matmuls ? recipe.activations : std::nullopt;
}

void promote_input(const Group& group, const std::optional<Spec>& wide) {
  for (Layer* layer : group.layers) {
    auto& quantizer = layer->input_site.quantizer;
    if (quantizer && wide) {
      Spec spec = quantizer->spec();
      spec.format = wide->format;
      spec.symmetric = wide->is_symmetric();
      quantizer->set_spec(spec);
    } else {
      quantizer.reset();
    }
  }
}

class Promote : public Step {
 public:
  void on_group(GroupFit& fit) override {
    const Spec* spec = fit.input_spec();
    const bool overridden = std::ranges::any_of(
        fit.group().layers, [](const Layer* layer) { return layer->input_site.overridden; });
    if (spec == nullptr || Format::named(spec->format).bits > 8 || overridden) return;
    const double error = fit.error(fit.conditioning, /*round_weights=*/false);
    fit.note({"promote", fit.group().name(), false, "not among the worst", error, error});
  }

  void end(ModelFit& fit) override {
    std::vector<StepNote> ranked = fit.model.preparation()->notes;
    std::erase_if(ranked, [](const StepNote& note) { return note.step != "promote"; });
    if (ranked.empty()) return;
    std::ranges::stable_sort(ranked, std::greater(), &StepNote::error_before);
    const double typical = ranked[ranked.size() / 2].error_before;
    ranked.resize(ranked.size() / kInputsForEachPromoted);

    std::map<std::string, Group> groups;
    for (const Group& group : fit.model.groups()) groups[group.name()] = group;
    const std::optional<Spec> wide = wide_spec(fit.model.preparation()->recipe);
    for (const StepNote& note : ranked) {
      if (note.error_before < kLeastExcess * typical) break;
      promote_input(groups.at(note.place), wide);
      fit.note({"promote", note.place, true, wide ? "input in " + wide->format : "input in float",
                note.error_before, 0});
    }
  }
};

const bool kPromoteRegistered = register_step("promote", [] { return std::make_shared<Promote>(); });

}  // namespace
}  // namespace wrapq
