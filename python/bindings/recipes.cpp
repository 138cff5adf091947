// The module itself, and the plain values that say how to quantize.
#include <array>

#include "bindings.h"
#include "wrapq/core/error.h"
#include "wrapq/core/presets.h"

namespace wrapq::python {
/// `...`, under a name that type checkers know.
struct Unchanged : py::ellipsis {
  using py::ellipsis::ellipsis;
};
}  // namespace wrapq::python

template <>
struct pybind11::detail::handle_type_name<wrapq::python::Unchanged> {
  static constexpr auto name = const_name("types.EllipsisType");
};

namespace wrapq::python {
namespace {

using ObserverArgument = py::typing::Union<py::str, py::type>;
using SpecArgument = py::typing::Union<Spec, py::str>;
using SpecField = py::typing::Union<Spec, py::str, py::none, Unchanged>;
using Pattern = py::typing::Union<py::str, py::type>;
using Overrides = py::typing::Dict<Pattern, SpecArgument>;
using Names = std::vector<std::string>;
using Steps = std::vector<py::typing::Union<py::str, py::type>>;

std::string observer_name(const ObserverArgument& observer) {
  return py::module_::import("wrapq.observers").attr("observer_name")(observer).cast<std::string>();
}

void assign_steps(Recipe& recipe, const Steps& steps) {
  Names names;
  for (const auto& step : steps) {
    names.push_back((py::isinstance<py::str>(step)
                         ? py::object(step)
                         : py::module_::import("wrapq.steps").attr("step_name")(step))
                        .cast<std::string>());
  }
  recipe.steps = std::move(names);
}

Spec spec_from(py::handle value) {
  if (py::isinstance<py::str>(value)) return {.format = value.cast<std::string>()};
  if (py::isinstance<Spec>(value)) return value.cast<Spec>();
  fail("Recipe: expected a Spec or a format's name, not {}.", std::string(py::repr(value)));
}

void assign_spec(std::optional<Spec>& field, const SpecField& value) {
  if (value.is(py::ellipsis())) return;
  field = value.is_none() ? std::nullopt : std::optional(spec_from(value));
}

std::string pattern_from(py::handle value) {
  if (py::isinstance<py::str>(value)) return value.cast<std::string>();
  if (py::isinstance<py::type>(value)) return fmt::format("<{}>", value.attr("__name__").cast<std::string>());
  fail("Recipe: a pattern is a string or a module's class, not {}.", std::string(py::repr(value)));
}

void assign_skip(Recipe& recipe, const std::vector<Pattern>& patterns) {
  Names names;
  for (const auto& pattern : patterns) names.push_back(pattern_from(pattern));
  recipe.skip = std::move(names);
}

void assign_overrides(Recipe& recipe, const Overrides& overrides) {
  decltype(recipe.overrides) specs;
  for (const auto& [pattern, spec] : overrides) specs.emplace_back(pattern_from(pattern), spec_from(spec));
  recipe.overrides = std::move(specs);
}

py::typing::Dict<py::str, Spec> overrides_of(const Recipe& recipe) {
  py::dict overrides;
  for (const auto& [pattern, spec] : recipe.overrides) overrides[py::str(pattern)] = spec;
  return overrides;
}

/// Lets the `copy` module copy a plain value.
template <class Value>
py::class_<Value> value_class(py::module_& module, const char* name, const char* doc) {
  py::class_<Value> bound(module, name, doc);
  bound
      .def("__eq__",
           [](const Value& self, const py::object& other) {
             return py::isinstance<Value>(other) && self == other.cast<const Value&>();
           })
      .def("__copy__", [](const Value& self) { return self; })
      .def("__deepcopy__", [](const Value& self, const py::object&) { return self; }, "memo"_a);
  return bound;
}

void bind_format(py::module_& module) {
  static constexpr std::array kKinds{"integer", "e4m3", "e5m2", "e2m1", "nf4", "bnb_fp4"};
  value_class<Format>(module, "Format", "A set of values that a tensor can be rounded to, before scaling.")
      .def(py::init(&Format::named), "name"_a)
      .def_static("named", &Format::named, "name"_a)
      .def_property_readonly("kind",
                             [](const Format& self) { return kKinds.at(static_cast<size_t>(self.kind)); })
      .def_readonly("bits", &Format::bits)
      .def_readonly("is_signed", &Format::is_signed)
      .def_property_readonly("name", &Format::name)
      .def_property_readonly("lowest", &Format::lowest)
      .def_property_readonly("highest", &Format::highest)
      .def_property_readonly("is_integer", &Format::is_integer)
      .def("__repr__", [](const Format& self) { return fmt::format("Format('{}')", self.name()); });
}

Spec make_spec(const std::string& format, std::optional<Granularity> granularity, std::optional<int64_t> axis,
               int64_t group_size, std::optional<bool> symmetric, bool dynamic, bool power_of_two,
               const ObserverArgument& observer, const std::optional<std::map<std::string, double>>& options,
               bool float16_scale, bool searched, bool fp8_scale) {
  Spec spec{format, granularity, axis, group_size, symmetric, dynamic, power_of_two, observer_name(observer)};
  if (options) spec.observer_options = *options;
  spec.float16_scale = float16_scale;
  spec.searched = searched;
  spec.fp8_scale = fp8_scale;
  spec.validate();
  return spec;
}

void bind_spec(py::module_& module) {
  value_class<Spec>(module, "Spec", "How one tensor is rounded. What is None is chosen for that tensor.")
      .def(py::init(&make_spec), "format"_a = "int8", py::kw_only(), "granularity"_a = py::none(),
           "axis"_a = py::none(), "group_size"_a = 0, "symmetric"_a = py::none(), "dynamic"_a = false,
           "power_of_two"_a = false, "observer"_a = "minmax", "observer_options"_a = py::none(),
           "float16_scale"_a = false, "searched"_a = false, "fp8_scale"_a = false)
      .def_readwrite("format", &Spec::format)
      .def_readwrite("granularity", &Spec::granularity)
      .def_readwrite("axis", &Spec::axis)
      .def_readwrite("group_size", &Spec::group_size)
      .def_readwrite("symmetric", &Spec::symmetric)
      .def_readwrite("dynamic", &Spec::dynamic)
      .def_readwrite("power_of_two", &Spec::power_of_two)
      .def_readwrite("fp8_scale", &Spec::fp8_scale)
      .def_readwrite("searched", &Spec::searched)
      .def_readwrite("float16_scale", &Spec::float16_scale)
      .def_property(
          "observer", [](const Spec& self) { return self.observer; },
          [](Spec& self, const ObserverArgument& observer) { self.observer = observer_name(observer); })
      .def_readwrite("observer_options", &Spec::observer_options)
      .def("validate", &Spec::validate)
      .def("is_symmetric", &Spec::is_symmetric)
      .def("describe", &Spec::describe)
      .def("__repr__", [](const Spec& self) { return fmt::format("Spec({})", self.describe()); });
}

void bind_target(py::module_& module) {
  py::class_<Target>(module, "Target", "What a runtime needs and does.")
      .def(py::init([](std::string_view name) { return Target::named(name); }), "name"_a)
      .def_static("named", &Target::named, "name"_a, py::return_value_policy::copy)
      .def_readonly("name", &Target::name)
      .def_readonly("asymmetric", &Target::asymmetric)
      .def_readonly("wide_integers", &Target::wide_integers)
      .def_readonly("integer_convolution_output", &Target::integer_convolution_output)
      .def_readonly("saturating_products", &Target::saturating_products)
      .def_readonly("keeps_architecture", &Target::keeps_architecture)
      .def_readonly("weight_only_block", &Target::weight_only_block);
}

Recipe make_recipe(const std::string& preset, const std::optional<std::string>& target,
                   std::optional<Placement> placement, const SpecField& weights, const SpecField& tables,
                   const SpecField& inputs, const SpecField& activations, const SpecField& kv_cache,
                   const std::optional<Steps>& steps, const std::optional<std::vector<Pattern>>& skip,
                   const std::optional<Overrides>& overrides, int64_t step_samples,
                   std::optional<int64_t> written_samples, std::optional<bool> float16) {
  Recipe recipe(preset, target.value_or(""));
  if (placement) recipe.placement = *placement;
  assign_spec(recipe.weights, weights);
  assign_spec(recipe.tables, tables);
  assign_spec(recipe.inputs, inputs);
  assign_spec(recipe.activations, activations);
  assign_spec(recipe.kv_cache, kv_cache);
  if (steps) assign_steps(recipe, *steps);
  if (skip) assign_skip(recipe, *skip);
  if (overrides) assign_overrides(recipe, *overrides);
  recipe.step_samples = step_samples;
  recipe.written_samples = written_samples.value_or(recipe.written_samples);
  recipe.float16 = float16.value_or(recipe.float16);
  recipe.validate();
  return recipe;
}

void bind_recipe(py::module_& module) {
  auto recipe = value_class<Recipe>(
      module, "Recipe",
      "What to quantize and how: a preset, and what differs from it. None leaves tensors in float.");
  const py::ellipsis preset;
  recipe
      .def(py::init(&make_recipe), "preset"_a = "w8a8", "target"_a = py::none(), py::kw_only(),
           "placement"_a = py::none(), "weights"_a = preset, "tables"_a = preset, "inputs"_a = preset,
           "activations"_a = preset, "kv_cache"_a = preset, "steps"_a = py::none(), "skip"_a = py::none(),
           "overrides"_a = py::none(), "step_samples"_a = Recipe().step_samples,
           "written_samples"_a = py::none(), "float16"_a = py::none())
      .def_static("presets", &Recipe::presets)
      .def_static("from_json", &Recipe::from_json, "text"_a)
      .def("to_json", &Recipe::to_json)
      .def("validate", &Recipe::validate)
      .def_readwrite("preset", &Recipe::preset)
      .def_property(
          "target", [](const Recipe& self) { return self.target; },
          [](Recipe& self, const std::string& target) { self = with_target(self, target); },
          "Setting it also changes the formats that the preset chose for the old target.")
      .def_readwrite("placement", &Recipe::placement)
      .def_property(
          "steps", [](const Recipe& self) { return self.steps; }, &assign_steps)
      .def_readwrite("optional_steps", &Recipe::optional_steps)
      .def_readwrite("float16", &Recipe::float16)
      .def_readwrite("skip_ops", &Recipe::skip_ops)
      .def_readwrite("accuracy_level", &Recipe::accuracy_level)
      .def_readwrite("step_samples", &Recipe::step_samples)
      .def_readwrite("written_samples", &Recipe::written_samples)
      .def_property(
          "skip", [](const Recipe& self) { return self.skip; }, &assign_skip)
      .def(py::pickle([](const Recipe& self) { return self.to_json(); }, &Recipe::from_json))
      .def_property("overrides", &overrides_of, &assign_overrides)
      .def("__repr__", [](const Recipe& self) { return fmt::format("Recipe({})", self.to_json()); });
  for (const auto& entry : {std::pair{"weights", &Recipe::weights},
                            {"tables", &Recipe::tables},
                            {"inputs", &Recipe::inputs},
                            {"activations", &Recipe::activations},
                            {"kv_cache", &Recipe::kv_cache}}) {
    const auto field = entry.second;
    recipe.def_property(
        entry.first, [field](const Recipe& self) { return self.*field; },
        [field](Recipe& self, const SpecField& value) { assign_spec(self.*field, value); });
  }
}

}  // namespace

void bind_recipes(py::module_& module) {
  bind_format(module);
  bind_spec(module);
  bind_target(module);
  bind_recipe(module);
}

void bind_study(py::module_& module);

}  // namespace wrapq::python

PYBIND11_MODULE(_C, module) {
  using namespace wrapq::python;
  py::module_::import("torch");  // It registers the types that these functions take.
  module.doc() = "libwrapq's classes and functions.";
  const auto& error = py::register_exception<wrapq::Error>(module, "Error", PyExc_ValueError);
  error.doc() = "Bad input or misuse. The message names the place, the rule, the value and the way out.";
  bind_recipes(module);
  bind_quantizers(module);
  bind_wrappers(module);
  bind_models(module);
  bind_study(module);
}
