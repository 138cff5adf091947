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
/// Where errors cannot be weighed by their share of a stream, one below this is not worth the time.
constexpr double kLeastError = 2e-3;
constexpr size_t kLinearGroupsForEachLoneConvolution = 8;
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

/// An integer convolution must round its output too. Before a transformer that output is the residual stream,
/// whose error every layer then carries, and the convolution is too little of the work to gain much.
void promote_lone_convolutions(ModelFit& fit) {
  std::vector<Group> convolutions = fit.model.groups();
  const size_t linear = std::erase_if(convolutions, [](const Group& group) { return group.is_linear(); });
  if (convolutions.size() * kLinearGroupsForEachLoneConvolution > linear) return;
  for (const Group& group : convolutions) {
    Layer& layer = *group.layers.front();
    const auto is_own = [](const Site& site) {
      return site.quantizer && site.quantizer->aliases.empty() && !site.overridden;
    };
    if (!is_own(layer.input_site) || !is_own(layer.output_site) || !layer.has_integer_operands() ||
        fit.model.preparation()->recipe.placement == Placement::everything) {
      continue;
    }
    layer.input_site.quantizer = layer.output_site.quantizer = nullptr;
    fit.note({"promote", layer.name, true, "input and output in float"});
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
    if (!fit.group().is_linear() || spec == nullptr || Format::named(spec->format).bits > 8 || overridden)
      return;
    const double error = fit.error(fit.conditioning, /*round_weights=*/false);
    fit.note({"promote", fit.group().name(), false, "not among the worst", error, error});
  }

  void end(ModelFit& fit) override {
    promote_lone_convolutions(fit);
    weigh_by_share(fit.model);
    std::vector<StepNote> ranked = fit.model.preparation()->notes;
    std::erase_if(ranked, [](const StepNote& note) { return note.step != "promote" || note.applied; });
    if (ranked.empty()) return;
    std::ranges::stable_sort(ranked, std::greater(), &StepNote::error_before);
    const double typical = ranked[ranked.size() / 2].error_before;
    ranked.resize(ranked.size() / kInputsForEachPromoted);

    std::map<std::string, Group> groups;
    for (const Group& group : fit.model.groups()) groups[group.name()] = group;
    const std::optional<Spec> wide = wide_spec(fit.model.preparation()->recipe);
    const double least_error = fit.model.residual_stream() ? 0 : kLeastError;
    for (const StepNote& note : ranked) {
      if (note.error_before < std::max(kLeastExcess * typical, least_error)) break;
      promote_input(groups.at(note.place), wide);
      fit.note({"promote", note.place, true, wide ? "input in " + wide->format : "input in float",
                note.error_before, 0});
    }
  }
};

const bool kPromoteRegistered = register_step("promote", [] { return std::make_shared<Promote>(); });

}  // namespace
}  // namespace wrapq
