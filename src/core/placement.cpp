#include <c10/util/Exception.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <tuple>

#include "core/block_specs.h"
#include "core/json.h"
#include "core/names.h"
#include "core/patterns.h"
#include "core/served_specs.h"
#include "wrapq/core/pipeline.h"

namespace wrapq {
namespace {

/// What the recipe says of one site.
struct Choice {
  Site* site = nullptr;
  Layer* layer = nullptr;
  std::optional<Spec> spec;
  const std::string* override_pattern = nullptr;
  bool skipped = false;
};

std::optional<Spec> spec_for_role(const Recipe& recipe, Role role) {
  const auto from = [&](Placement least) {
    return recipe.placement < least ? std::nullopt : recipe.activations ? recipe.activations : recipe.inputs;
  };
  switch (role) {
    case Role::weight:
      return recipe.weights;
    case Role::table:
      return recipe.tables;
    case Role::input:
      return recipe.inputs;
    case Role::attention:
      return from(Placement::attention);
    case Role::cache:
      return recipe.kv_cache ? recipe.kv_cache : from(Placement::attention);
    case Role::other:
    case Role::gain:
      return from(Placement::everything);
    case Role::optional:
      break;
  }
  return std::nullopt;
}

bool has_groups(const Spec& spec) { return spec.group_size > 0 || spec.granularity == Granularity::group; }

/// A scale of half the size pays for a group of half the size.
int64_t group_size_for(int64_t width, const Spec& spec) {
  const int64_t largest = spec.fp8_scale ? 32 : 64;
  for (int64_t size = largest; size >= 16; size /= 2) {
    if (width % size == 0) return size;
  }
  return largest;
}

/// Fills in what the spec leaves to the tensor.
Spec resolve_spec(Spec spec, const Choice& choice, const Target& target) {
  const Site& site = *choice.site;
  const bool is_matrix = site.is_constant() && choice.layer != nullptr;
  if (site.role == Role::gain)
    return {.format = spec.format, .granularity = Granularity::tensor, .symmetric = spec.is_symmetric()};
  if (!spec.granularity) {
    spec.granularity = has_groups(spec)         ? Granularity::group
                       : is_matrix || spec.axis ? Granularity::channel
                                                : Granularity::tensor;
  }
  if (spec.granularity == Granularity::channel) spec.axis = spec.axis.value_or(site.channel_axis);
  if (is_matrix && spec.axis && *spec.axis < 0) *spec.axis += choice.layer->weight.dim();
  if (spec.granularity == Granularity::group && spec.group_size == 0) {
    spec.group_size = is_matrix ? group_size_for(choice.layer->weight.size(-1), spec) : 32;
  }
  spec.symmetric = spec.is_symmetric();
  const bool follows_tokens =
      spec.granularity == Granularity::token || spec.granularity == Granularity::group;
  if (!is_matrix && follows_tokens && !spec.dynamic) {
    fail("prepare: '{}' has a scale per {}, which no calibration can fix. Make its spec dynamic.", site.name,
         granularity_name(*spec.granularity));
  }
  if (is_matrix && spec.dynamic) fail("prepare: '{}' is a weight, so its spec cannot be dynamic.", site.name);
  if (!target.asymmetric && (!*spec.symmetric || spec.format.starts_with("uint"))) {
    fail("prepare: '{}' is {}, and {} takes only signed, symmetric formats.", site.name, spec.describe(),
         target.name);
  }
  if (spec.float16_scale && !target.float16_scales) {
    fail(
        "prepare: '{}' has float16 scales, which would keep it off the integer kernels of {}. They are for "
        "the target tensorrt.",
        site.name, target.name);
  }
  if (is_block_format(spec) && target.requantizes) {
    fail("prepare: '{}' is {}, which {} cannot load. Choose the target tensorrt.", site.name, spec.describe(),
         target.name);
  }
  // The same values, in the type whose products cannot saturate.
  if (is_matrix && target.saturating_products && spec.format == "int8" && !*spec.symmetric)
    spec.format = "uint8";
  if (!target.keeps_architecture) {
    if (spec.fp8_scale && spec.power_of_two)
      fail("prepare: '{}' has FP8 scales, which cannot all be powers of two.", site.name);
    return spec;
  }
  check_served_spec(site, choice.layer, spec);
  // Servers merge layers that read one tensor, and need one scale for them all. Powers of two can be traded.
  if (spec.fp8_scale) spec.power_of_two = is_matrix;
  return spec;
}

/// `name` once for each class of each module that it is or lies in, with `<Class>` for that module's path.
std::vector<std::string> names_by_class(const std::string& name, const ModuleClasses& classes) {
  std::vector<std::string> names;
  for (std::string path = name;; path = parent_name(path)) {
    const std::string rest = path.empty() ? "." + name : name.substr(path.size());
    if (const auto found = classes.find(path); found != classes.end()) {
      for (const std::string& kind : found->second) names.push_back(fmt::format("<{}>{}", kind, rest));
    }
    if (path.empty()) return names;
  }
}

void add_names_by_class(Model& model, const Recipe& recipe, const ModuleClasses& classes) {
  const auto by_class = [](const std::string& pattern) { return pattern.starts_with('<'); };
  if (std::ranges::none_of(recipe.skip, by_class) &&
      std::ranges::none_of(std::views::keys(recipe.overrides), by_class)) {
    return;
  }
  for (Site* site : model.sites()) {
    std::erase_if(site->aliases, by_class);
    std::ranges::copy(names_by_class(site->name, classes), std::back_inserter(site->aliases));
  }
}

std::vector<Choice> default_choices(Model& model, const Recipe& recipe) {
  std::map<const Site*, Layer*> owners;
  for (Layer* layer : model.layers()) {
    for (const Site* site : {&layer->input_site, &layer->weight_site, &layer->output_site})
      owners[site] = layer;
  }
  const Target& target = Target::named(recipe.target);
  std::vector<Choice> choices;
  for (Site* site : model.sites()) {
    Choice choice{site, owners[site], spec_for_role(recipe, site->role)};
    const bool is_kernel = site->role == Role::weight && choice.layer->kind != Layer::Kind::linear;
    const bool fits_no_group = target.has_few_forms && site->role == Role::weight && choice.spec &&
                               choice.spec->group_size == 0 && choice.layer->weight.size(-1) % 64 != 0;
    if ((is_kernel || fits_no_group) && choice.spec && has_groups(*choice.spec)) choice.spec = recipe.tables;
    if (site->role == Role::table && target.keeps_architecture) choice.spec.reset();
    // No runtime has a convolution that is quick on an input which it must first measure.
    const bool feeds_kernel =
        site->role == Role::input && choice.layer != nullptr && choice.layer->kind != Layer::Kind::linear;
    if (feeds_kernel && choice.spec && choice.spec->dynamic &&
        (has_groups(*choice.spec) || target.packs_weights))
      choice.spec.reset();
    choice.skipped = std::any_of(recipe.skip.begin(), recipe.skip.end(),
                                 [&](const std::string& pattern) { return pattern_covers(pattern, *site); });
    choices.push_back(std::move(choice));
  }
  return choices;
}

void apply_override(const std::string& pattern, const Spec& spec, std::vector<Choice>& choices) {
  bool applied = false;
  for (Choice& choice : choices) {
    // Only a pattern that spells out a quantizer's own name adds one that the recipe lacks.
    const std::string& name = choice.site->name;
    const bool spelt_out = pattern.ends_with(name.substr(name.rfind('.') + 1));
    if ((!choice.spec && !spelt_out) || !pattern_covers(pattern, *choice.site)) continue;
    choice.spec = spec;
    choice.override_pattern = &pattern;
    applied = true;
  }
  if (!applied) {
    fail(
        "prepare: the override '{}' matches only tensors that this recipe leaves in float. End the pattern "
        "with "
        "a quantizer's name, such as '.output_quantizer', to add one.",
        pattern);
  }
}

/// The sites of each tensor, in order. A skipped layer reads the float tensor, so it shares nothing. Nor
/// do the layers of a tied weight that are to round it differently.
std::vector<std::vector<Choice*>> readers_by_tensor(std::vector<Choice>& choices, const Target& target) {
  std::map<const Site*, bool> skipped;
  for (const Choice& choice : choices) skipped[choice.site] = choice.skipped;
  std::map<std::tuple<const void*, int64_t, std::string>, size_t> positions;
  std::vector<std::vector<Choice*>> tensors;
  for (Choice& choice : choices) {
    if (choice.skipped && choice.layer != nullptr && skipped[&choice.layer->weight_site]) continue;
    const void* tensor = choice.site->leader != nullptr ? choice.site->leader : choice.site;
    std::string settings;
    if (choice.layer != nullptr && choice.site->is_constant()) {
      tensor = choice.layer->weight.unsafeGetTensorImpl();
      if (choice.spec) settings = spec_to_json(resolve_spec(*choice.spec, choice, target)).dump();
    }
    const auto [entry, is_new] =
        positions.try_emplace({tensor, choice.site->channel_axis, settings}, tensors.size());
    if (is_new) tensors.emplace_back();
    tensors[entry->second].push_back(&choice);
  }
  return tensors;
}

/// The reader whose spec holds for all, or null if the tensor stays float.
const Choice* deciding_reader(const std::vector<Choice*>& readers) {
  const Choice* decider = nullptr;
  for (const Choice* reader : readers) {
    if (reader->skipped) return nullptr;
    if (!reader->spec) continue;
    const bool settled = decider != nullptr && decider->override_pattern != nullptr;
    if (settled && reader->override_pattern != nullptr && reader->spec != decider->spec) {
      fail("prepare: '{}' and '{}' are one quantizer, and the overrides '{}' and '{}' conflict on it.",
           decider->site->name, reader->site->name, *decider->override_pattern, *reader->override_pattern);
    }
    if (decider == nullptr || (!settled && reader->override_pattern != nullptr)) decider = reader;
  }
  return decider;
}

/// A server merges the layers of a group into one, which has one scheme and rounds no input without its
/// weight.
void give_groups_one_scheme(Model& model, std::vector<Choice>& choices) {
  std::map<const Site*, Choice*> by_site;
  for (Choice& choice : choices) by_site[choice.site] = &choice;
  for (const Group& group : model.groups()) {
    std::vector<Choice*> weights;
    for (const Layer* layer : group.layers) weights.push_back(by_site.at(&layer->weight_site));
    const Choice* decider = deciding_reader(weights);
    for (Choice* weight : weights) {
      if (decider != nullptr) weight->spec = decider->spec;
      if (decider == nullptr) weight->skipped = by_site.at(&weight->layer->input_site)->skipped = true;
    }
  }
}

std::map<Site*, std::shared_ptr<Quantizer>> make_quantizers(std::vector<Choice>& choices,
                                                            const Target& target) {
  std::map<Site*, std::shared_ptr<Quantizer>> placed;
  for (const auto& readers : readers_by_tensor(choices, target)) {
    const Choice* decider = deciding_reader(readers);
    if (decider == nullptr) continue;
    const auto quantizer = std::make_shared<Quantizer>(readers.front()->site->name,
                                                       resolve_spec(*decider->spec, *decider, target));
    for (const Choice* reader : readers) {
      placed[reader->site] = quantizer;
      if (reader != readers.front()) quantizer->aliases.push_back(reader->site->name);
    }
  }
  return placed;
}

}  // namespace

void Model::place_for_target(const Target& target, const SiteFilter& is_skipped) {
  if (!target.integer_convolution_output) return;
  for (Layer* layer : layers()) {
    Site& output = layer->output_site;
    if (is_skipped(output) || output.quantizer) continue;
    if (layer->kind == Layer::Kind::convolution && layer->has_integer_operands())
      output.quantizer = std::make_shared<Quantizer>(output.name, layer->input_site.quantizer->spec());
  }
}

void prepare(Model& model, const Recipe& recipe, const ModuleClasses& classes) {
  if (model.preparation()) fail("prepare: the model is already prepared. Prepare the float model instead.");
  recipe.validate();
  const Target& target = Target::named(recipe.target);
  if (target.keeps_architecture) check_served_model(model);
  add_names_by_class(model, recipe, classes);
  std::vector<Choice> choices = default_choices(model, recipe);
  if (choices.empty() && !recipe.float16) fail("prepare: the model holds no layer that wrapq can quantize.");

  std::vector<std::string> bare = model.bare_layers();
  std::vector<std::string> names = bare;
  for (const std::string& name : bare)
    std::ranges::copy(names_by_class(name, classes), std::back_inserter(names));
  for (const Choice& choice : choices) names.push_back(choice.site->name);
  for (const Choice& choice : choices)
    names.insert(names.end(), choice.site->aliases.begin(), choice.site->aliases.end());
  for (const std::string& pattern : recipe.skip) {
    require_match(pattern, "skip", names);
    const auto covers = [&](const std::string& name) { return pattern_covers(pattern, name); };
    std::erase_if(bare, [&](const std::string& name) {
      return covers(name) || std::ranges::any_of(names_by_class(name, classes), covers);
    });
  }
  for (const auto& [pattern, spec] : recipe.overrides) {
    require_match(pattern, "override", names);
    apply_override(pattern, spec, choices);
  }
  if (target.keeps_architecture) give_groups_one_scheme(model, choices);
  const auto placed = make_quantizers(choices, target);
  if (!bare.empty() && recipe.weights) {
    TORCH_WARN("prepare: these weighted layers cannot be quantized and stay in float: ", some_names(bare));
  }

  for (const auto& [site, quantizer] : placed) site->quantizer = quantizer;
  for (const Choice& choice : choices) {
    choice.site->overridden = choice.override_pattern != nullptr;
    choice.site->skipped = choice.skipped;
  }
  for (Layer* layer : model.layers()) layer->target = &target;
  model.place_for_target(target, [](const Site& site) { return site.skipped; });
  model.set_preparation(std::make_shared<Preparation>(Preparation{recipe}));
}

}  // namespace wrapq
