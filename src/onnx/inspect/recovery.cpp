// Finds the recipe that gives a file's layout: the nearest plain one, and patterns for the rest.
#include "onnx/inspect/recovery.h"

#include <ATen/TensorOperators.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <regex>
#include <set>

#include "core/names.h"
#include "core/patterns.h"
#include "wrapq/core/pipeline.h"

namespace wrapq::exporting {
namespace {

using Specs = std::map<std::string, std::optional<Spec>>;

using Operands = std::set<std::pair<const Node*, int>>;

/// The rounding that all readers of `value` get, unless `covered` operands or a later site account for it.
const Rounding* rounding_for_all(const Survey& survey, const Name& value, const Operands& covered) {
  std::set<const Rounding*> read;
  for (const Node* node : survey.parts.index.readers(value)) {
    for (int input = 0; input < node->input_size(); ++input) {
      if (node->input(input) == value) read.insert(survey.roundings.at(*node, input));
    }
  }
  if (read.size() != 1) return nullptr;
  const bool has_later_site = rectifier_after(survey.parts, value) != nullptr;
  const bool is_needed = std::ranges::any_of(survey.uses_of(value), [&](const auto& use) {
    return !read.contains(survey.roundings.at(*use.first, use.second)) ||
           (!has_later_site && !covered.contains(use));
  });
  return is_needed ? *read.begin() : nullptr;
}

class SpecReader {
 public:
  SpecReader(const Survey& survey, const WantedRoundings& wanted) {
    for (const Site* site : survey.parts.sites) {
      const Rounding* rounding = wanted.at(site->name);
      if (rounding == nullptr) continue;
      // One zero point can lie in the middle by chance, and one scale be a power of two.
      Traits& traits = traits_[{site->is_constant(), rounding->type}];
      traits.symmetric &= rounding->is_symmetric();
      traits.power_of_two &=
          rounding->scale.defined() && std::get<0>(rounding->scale.frexp()).eq(0.5).all().item<bool>();
    }
  }

  std::optional<Spec> operator()(const Site& site, const Rounding* rounding) const {
    if (rounding == nullptr || format_name(*rounding).empty()) return {};
    const Traits& traits = traits_.at({site.is_constant(), rounding->type});
    return Spec{.format = format_name(*rounding),
                .granularity = rounding->granularity,
                .group_size = rounding->group_size,
                .symmetric = traits.symmetric,
                .dynamic = rounding->dynamic,
                .power_of_two = traits.power_of_two,
                .float16_scale = rounding->float16_scale,
                .fp8_scale = rounding->fp8_scale};
  }

 private:
  struct Traits {
    bool symmetric = true;
    bool power_of_two = true;
  };
  std::map<std::pair<bool, DataType>, Traits> traits_;
};

std::optional<Spec> commonest(const Survey& survey, const Specs& specs, std::initializer_list<Role> roles) {
  std::map<std::string, int> counts;
  std::optional<Spec> best;
  for (const Site* site : survey.parts.sites) {
    const std::optional<Spec>& spec = specs.at(site->name);
    if (!spec || std::ranges::find(roles, site->role) == roles.end()) continue;
    const int count = ++counts[spec->describe()];
    if (!best || count > counts[best->describe()]) best = spec;
  }
  return best;
}

std::string preset_like(const std::optional<Spec>& weights, const std::optional<Spec>& inputs) {
  const Format weight = Format::named(weights ? weights->format : "int8");
  const bool has_narrow_inputs = inputs && Format::named(inputs->format).bits <= 8;
  if (weight.bits < 8) return has_narrow_inputs ? "w4a8" : "w4a16";
  return !weight.is_integer() ? "fp8" : has_narrow_inputs ? "w8a8" : "w8a16";
}

/// Up to the sign of the type, which placement may change.
bool rounds_alike(const std::optional<Spec>& a, const std::optional<Spec>& b) {
  const auto grid = [](const Spec& spec) {
    const Format format = Format::named(spec.format);
    return std::tuple(format.kind, format.bits, spec.granularity, spec.group_size, spec.is_symmetric(),
                      spec.dynamic);
  };
  return a && b ? grid(*a) == grid(*b) : !a && !b;
}

class QuietScope : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

class Recovery {
 public:
  Recovery(const Survey& survey, const WantedRoundings& wanted) : survey_(survey), wanted_(wanted) {
    const SpecReader spec_of(survey, wanted);
    for (const Site* site : survey.parts.sites) specs_[site->name] = spec_of(*site, wanted.at(site->name));
  }

  RecoveredRecipe run() {
    Recipe recipe = nearest_plain_recipe();
    // A skip can take away a quantizer that the target added, so there may be more to mend afterwards.
    constexpr int kMostRounds = 3;
    std::vector<const Site*> wrong = misplaced(recipe);
    for (int round = 0; round < kMostRounds && !wrong.empty(); ++round) {
      mend(recipe, wrong);
      wrong = misplaced(recipe);
    }
    RecoveredRecipe result{recipe};
    for (const Site* site : wrong) result.unreproduced.push_back(site->name);
    std::set<const Rounding*> placed;
    for (const auto& [name, rounding] : wanted_) placed.insert(specs_.at(name) ? rounding : nullptr);
    for (const Rounding& rounding : survey_.roundings.tensors) {
      const std::string kind = survey_.describe(rounding).kind;
      if (!placed.contains(&rounding) && kind != "biases" && kind != "other constants")
        result.unreproduced.push_back(rounding.value);
    }
    return result;
  }

 private:
  Recipe nearest_plain_recipe() const {
    const auto weights = commonest(survey_, specs_, {Role::weight});
    const auto inputs = commonest(survey_, specs_, {Role::input});
    const bool fits_tensorrt = find_problems(survey_).at("tensorrt").empty();
    Recipe recipe(preset_like(weights, inputs), fits_tensorrt ? "tensorrt" : "onnxruntime");
    recipe.steps.clear();
    recipe.weights = weights;
    recipe.inputs = inputs;
    recipe.tables = commonest(survey_, specs_, {Role::table});
    recipe.activations = commonest(survey_, specs_, {Role::attention, Role::cache, Role::other});
    if (recipe.activations == recipe.inputs) recipe.activations.reset();
    size_t fewest = misplaced(recipe).size();
    for (const Placement placement : {Placement::attention, Placement::everything}) {
      Recipe wider = recipe;
      wider.placement = placement;
      if (const size_t count = misplaced(wider).size(); count < fewest)
        std::tie(recipe, fewest) = std::pair(wider, count);
    }
    return recipe;
  }

  /// The sites that the recipe rounds otherwise than the file does.
  std::vector<const Site*> misplaced(const Recipe& recipe) const {
    const auto model = survey_.model->float_copy();
    const QuietScope quiet;
    prepare(*model, recipe);
    const Parts& parts = model->contents().parts();
    std::set<const Site*> harmless;
    for (const Place& place : parts.places) {
      if (is_rounded_anyway(place)) harmless.insert(place.site);
    }
    std::vector<const Site*> wrong;
    for (size_t i = 0; i < parts.sites.size(); ++i) {
      const Site& site = *parts.sites[i];
      const auto placed = site.quantizer ? std::optional(site.quantizer->spec()) : std::nullopt;
      const auto& spec = specs_.at(site.name);
      if (!rounds_alike(placed, spec) && (spec || !harmless.contains(&site)))
        wrong.push_back(survey_.parts.sites[i]);
    }
    return wrong;
  }

  /// Whether the file has the tensor rounded wherever this place would, though through another site.
  bool is_rounded_anyway(const Place& place) const {
    if (place.input) return survey_.roundings.at(*place.node, *place.input) != nullptr;
    return std::ranges::all_of(survey_.uses_of(place.value), [&](const auto& use) {
      return survey_.roundings.at(*use.first, use.second) != nullptr;
    });
  }

  /// The broadest pattern for the site that covers only sites which want the same.
  std::string pattern_for(const Site& site) {
    static const std::regex number("[0-9]+");
    const std::optional<Spec>& spec = specs_.at(site.name);
    std::vector names{site.name};
    if (!spec) names.insert(names.begin(), parent_name(site.name));
    for (const std::string& name : names) {
      for (const std::string& pattern :
           {std::regex_replace(pattern_for_name(name), number, "*"), pattern_for_name(name)}) {
        if (too_broad_.contains(pattern)) continue;
        const bool fits = std::ranges::all_of(survey_.parts.sites, [&](const Site* other) {
          return specs_.at(other->name) == spec || !pattern_covers(pattern, *other);
        });
        if (fits) return pattern;
        too_broad_.insert(pattern);
      }
    }
    return pattern_for_name(site.name);
  }

  void mend(Recipe& recipe, const std::vector<const Site*>& wrong) {
    for (const Site* site : wrong) {
      if (std::ranges::any_of(patterns_,
                              [&](const std::string& known) { return pattern_covers(known, *site); }))
        continue;
      const std::string& pattern = patterns_.emplace_back(pattern_for(*site));
      if (const auto& spec = specs_.at(site->name)) {
        recipe.overrides.emplace_back(pattern, *spec);
      } else {
        recipe.skip.push_back(pattern);
      }
    }
  }

  const Survey& survey_;
  const WantedRoundings& wanted_;
  Specs specs_;
  std::vector<std::string> patterns_;
  std::set<std::string> too_broad_;
};

}  // namespace

WantedRoundings wanted_roundings(const Survey& survey) {
  WantedRoundings wanted;
  for (const FileLayer& found : survey.parts.layers)
    wanted[found.layer.weight_site.name] = survey.weight_of(found);
  Operands covered;
  for (const Place& place : survey.parts.places) {
    if (place.input && place.site->role != Role::optional) covered.emplace(place.node, *place.input);
  }
  std::set<const Rounding*> for_all;
  for (const Place& place : survey.parts.places) {
    const Rounding* rounding = place.input ? survey.roundings.at(*place.node, *place.input)
                                           : rounding_for_all(survey, place.value, covered);
    if (!place.input) for_all.insert(rounding);
    const bool is_covered = place.input && place.site->role == Role::optional && for_all.contains(rounding);
    wanted[place.site->name] = is_covered ? nullptr : rounding;
  }
  return wanted;
}

RecoveredRecipe recipe_for(const Survey& survey, const WantedRoundings& wanted) {
  if (survey.roundings.tensors.empty())
    fail("'{}' is not quantized, so it has no recipe.", survey.model->files().front().string());
  return Recovery(survey, wanted).run();
}

}  // namespace wrapq::exporting

namespace wrapq {

RecoveredRecipe recover_recipe(const std::filesystem::path& path) {
  const exporting::Survey survey(path);
  return recipe_for(survey, wanted_roundings(survey));
}

}  // namespace wrapq
