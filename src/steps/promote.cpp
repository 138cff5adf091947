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
/// Notes outlast a killed run, so they carry each writer's share of the residual stream to the end.
constexpr const char* kShareNote = "promote.share";

/// An error in a branch matters as much as that branch adds to the residual stream.
void weigh_by_share(Model& model) {
  std::vector<StepNote>& notes = model.preparation()->notes;
  std::map<std::string, double> shares;
  for (const StepNote& note : notes) {
    if (note.step == kShareNote) shares[note.place] = note.error_before;
  }
  std::erase_if(notes, [](const StepNote& note) { return note.step == kShareNote; });
  const std::optional<ResidualStream> stream = model.residual_stream();
  if (!stream) return;
  for (const auto& branch : stream->branches) {
    if (shares.contains(branch.writer->name))
      shares[branch.readers.front()->name] = shares[branch.writer->name];
  }
  for (StepNote& note : notes) {
    if (note.step == "promote" && shares.contains(note.place))
      note.error_before = note.error_after = note.error_before * shares[note.place];
  }
}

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
    if (fit.group().writes_residual)
      fit.note({kShareNote, fit.group().name(), false, "", fit.share_of_stream()});
    const Spec* spec = fit.input_spec();
    const bool overridden = std::ranges::any_of(
        fit.group().layers, [](const Layer* layer) { return layer->input_site.overridden; });
    if (!fit.group().is_linear() || spec == nullptr || Format::named(spec->format).bits > 8 || overridden) return;
    const double error = fit.error(fit.conditioning, /*round_weights=*/false);
    fit.note({"promote", fit.group().name(), false, "not among the worst", error, error});
  }

  void end(ModelFit& fit) override {
    weigh_by_share(fit.model);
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
