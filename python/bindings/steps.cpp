// What a step written in Python sees, and the processes that share a calibration.
#include <c10/util/ScopeExit.h>

#include <array>

#include "bindings.h"
#include "wrapq/analysis/step_summary.h"
#include "wrapq/core/error.h"
#include "wrapq/core/pipeline.h"
#include "wrapq/core/step.h"

namespace wrapq::python {
namespace {

using Phase = Step::Phase;

/// A fit that a step may use during one call. Python may keep the object, which then refuses.
template <class Fit>
struct Lent {
  Fit& get() const {
    if (fit == nullptr) fail("a step's fit can be used only during the call that it was given to.");
    return *fit;
  }

  Fit* fit = nullptr;
  Phase phase = Phase::correction;
};
using LentGroupFit = Lent<GroupFit>;
using LentModelFit = Lent<ModelFit>;

/// A group, and the model that keeps its layers alive.
struct HeldGroup {
  Group group;
  py::object model;
};

py::object python_model(Model& model) { return py::cast(&model, py::return_value_policy::reference); }

/// A site or layer that keeps its model alive.
template <class Part>
py::object part_of(const py::object& model, Part* part) {
  return py::cast(part, py::return_value_policy::reference_internal, model);
}

GroupFit& settled(const LentGroupFit& self, const char* what) {
  if (self.phase == Phase::conditioning) {
    fail(
        "GroupFit.{} depends on the conditioning, so it is for steps of the phases 'rounding' and "
        "'correction'.",
        what);
  }
  return self.get();
}

void check_conditioning(const Conditioning& conditioning, const GroupFit& fit) {
  const int64_t width = fit.weight().size(1);
  for (const Tensor& part : {conditioning.centre, conditioning.factor}) {
    if (part.defined() && (part.dim() != 1 || part.size(0) != width)) {
      fail("a centre or factor for '{}' has one entry for each of its {} inputs, not the shape {}.",
           fit.group().name(), width, c10::str(part.sizes()));
    }
  }
  const Tensor& mix = conditioning.mix;
  if (mix.defined() &&
      (mix.dim() != 2 || mix.numel() == 0 || mix.size(0) != mix.size(1) || width % mix.size(0) != 0)) {
    fail("a mix for '{}' is a square matrix whose size divides {}, not of the shape {}.", fit.group().name(),
         width, c10::str(mix.sizes()));
  }
}

class PythonStep : public Step, public py::trampoline_self_life_support {
 public:
  Phase phase() const override {
    static constexpr std::array kPhases{"conditioning", "rounding", "correction"};
    const py::gil_scoped_acquire gil;
    const py::object phase =
        py::cast(static_cast<const Step*>(this), py::return_value_policy::reference).attr("phase");
    const std::string name = py::str(PyCallable_Check(phase.ptr()) != 0 ? phase() : phase);
    for (size_t i = 0; i < kPhases.size(); ++i) {
      if (name == kPhases.at(i)) return static_cast<Phase>(i);
    }
    fail("a step's phase is 'conditioning', 'rounding' or 'correction', not '{}'.", name);
  }
  void begin(ModelFit& fit) override { lend("begin", fit); }
  void survey(ModelFit& fit, const Progress& progress) override { lend("survey", fit, progress); }
  void on_group(GroupFit& fit) override { lend("on_group", fit); }
  void end(ModelFit& fit) override { lend("end", fit); }
  void tune(ModelFit& fit, const Progress& progress) override { lend("tune", fit, progress); }

 private:
  template <class Fit, class... Rest>
  void lend(const char* name, Fit& fit, const Rest&... rest) {
    const py::gil_scoped_acquire gil;
    const py::function method = py::get_override<Step>(this, name);
    if (!method) return;
    const auto lent = std::make_shared<Lent<Fit>>(Lent<Fit>{&fit, phase()});
    const auto take_back = c10::make_scope_exit([&] { lent->fit = nullptr; });
    method(lent, rest...);
  }
};

class PythonPeers : public Peers, public py::trampoline_self_life_support {
 public:
  int64_t rank() const override { PYBIND11_OVERRIDE(int64_t, Peers, rank); }
  int64_t size() const override { PYBIND11_OVERRIDE(int64_t, Peers, size); }
  std::vector<TensorMap> gather(const TensorMap& own) override {
    PYBIND11_OVERRIDE(std::vector<TensorMap>, Peers, gather, own);
  }
  Tensor sum(const Tensor& own) override { PYBIND11_OVERRIDE(Tensor, Peers, sum, own); }
};

void bind_notes(py::module_& module) {
  py::class_<StepNote>(module, "StepNote",
                       "What one step decided for one place: a layer, a group's first layer, or 'model'.")
      .def(py::init<std::string, std::string, bool, std::string, double, double>(), "step"_a, "place"_a,
           "applied"_a, "detail"_a = "", "error_before"_a = 0.0, "error_after"_a = 0.0)
      .def_readonly("step", &StepNote::step)
      .def_readonly("place", &StepNote::place)
      .def_readonly("applied", &StepNote::applied)
      .def_readonly("detail", &StepNote::detail)
      .def_readonly("error_before", &StepNote::error_before)
      .def_readonly("error_after", &StepNote::error_after)
      .def("__repr__", [](const StepNote& self) {
        return fmt::format("StepNote('{}', '{}', {}, '{}', {:.4g}, {:.4g})", self.step, self.place,
                           self.applied ? "True" : "False", self.detail, self.error_before, self.error_after);
      });
  module.def("step_notes", [](Model& model) { return step_notes(model); }, "model"_a);
  module.def("summarize_steps", &summarize_steps, "notes"_a);
}

void bind_group_values(py::module_& module) {
  py::class_<Conditioning>(
      module, "Conditioning",
      "What is done to a group's input before it is rounded: mix((x - centre) / factor).")
      .def(py::init([](const MaybeTensor& centre, const MaybeTensor& factor, const MaybeTensor& mix) {
             const auto plain = [](const MaybeTensor& part) {
               return part ? part->detach().to(at::kFloat) : Tensor();
             };
             return Conditioning{plain(centre), plain(factor), plain(mix)};
           }),
           "centre"_a = py::none(), "factor"_a = py::none(), "mix"_a = py::none())
      .def_property_readonly("centre", [](const Conditioning& self) { return or_none(self.centre); })
      .def_property_readonly("factor", [](const Conditioning& self) { return or_none(self.factor); })
      .def_property_readonly("mix", [](const Conditioning& self) { return or_none(self.mix); })
      .def("transform", &Conditioning::transform);
  py::class_<ChannelStatistics>(module, "ChannelStatistics", "Of each channel of a group's plain input.")
      .def_readonly("low", &ChannelStatistics::low)
      .def_readonly("high", &ChannelStatistics::high)
      .def_readonly("mean", &ChannelStatistics::mean)
      .def_readonly("mean_square", &ChannelStatistics::mean_square);
  py::class_<Moments>(module, "Moments", "Means over the fitted rows of a group's conditioned input.")
      .def_property_readonly("hessian", &Moments::hessian)
      .def_property_readonly("pull", [](const Moments& self) { return or_none(self.pull); })
      .def_readonly("mean_input", &Moments::mean_input)
      .def_readonly("mean_miss", &Moments::mean_miss)
      .def_readonly("rows", &Moments::rows);
  py::class_<HeldGroup>(module, "Group", "The Linear layers that read one tensor, or one convolution.")
      .def_property_readonly("name", [](const HeldGroup& self) { return self.group.name(); })
      .def_property_readonly("layers",
                             [](const HeldGroup& self) {
                               py::typing::List<Layer> layers;
                               for (Layer* layer : self.group.layers)
                                 layers.append(part_of(self.model, layer));
                               return layers;
                             })
      .def_property_readonly("writes_residual",
                             [](const HeldGroup& self) { return self.group.writes_residual; })
      .def_property_readonly(
          "can_fold", [](const HeldGroup& self) { return self.group.fold != nullptr; },
          "Whether a conditioning's factor costs nothing at inference.")
      .def(
          "tie",
          [](const HeldGroup& self, const Tensor& values) {
            return self.group.tie ? self.group.tie(values) : values;
          },
          "values"_a, "Gives channels that must share a factor their largest value.");
}

void set_conditioning(const LentGroupFit& self, Conditioning conditioning) {
  GroupFit& fit = self.get();
  if (self.phase != Phase::conditioning)
    fail("only a step of the phase 'conditioning' can set the conditioning.");
  check_conditioning(conditioning, fit);
  const Tensor& factor = conditioning.factor;
  if (factor.defined() && !factor.isfinite().logical_and(factor.ne(0)).all().item<bool>()) {
    fail("the factor for '{}' must be finite and not zero. Clamp it.", fit.group().name());
  }
  if (factor.defined() && fit.group().tie && !fit.group().tie(factor).equal(factor)) {
    fail("some inputs of '{}' must share a factor. Pass it through fit.group.tie.", fit.group().name());
  }
  if (const Tensor& mix = conditioning.mix;
      mix.defined() && !mix.mm(mix.t()).allclose(mix.new_ones({mix.size(0)}).diag(), 0, 1e-3)) {
    fail("the mix for '{}' must be orthogonal, or the weight cannot undo it.", fit.group().name());
  }
  fit.conditioning = std::move(conditioning);
}

void bind_group_fit(py::module_& module) {
  using Self = const LentGroupFit&;
  const auto copy_of_spec = [](const Spec* spec) {
    return spec != nullptr ? std::optional(*spec) : std::nullopt;
  };
  py::classh<LentGroupFit>(module, "GroupFit",
                           "One group as steps see it. Its errors are measured on rows that were not fitted.")
      .def_property_readonly(
          "group", [](Self self) { return HeldGroup{self.get().group(), python_model(self.get().model())}; })
      .def_property_readonly("recipe", [](Self self) { return self.get().recipe(); })
      .def_property_readonly("statistics", [](Self self) { return self.get().statistics(); })
      .def_property_readonly("weight", [](Self self) { return self.get().weight(); })
      .def_property_readonly("input_spec", [=](Self self) { return copy_of_spec(self.get().input_spec()); })
      .def_property_readonly("weight_spec", [=](Self self) { return copy_of_spec(self.get().weight_spec()); })
      .def_property(
          "conditioning", [](Self self) { return self.get().conditioning; }, &set_conditioning)
      .def(
          "rows_of", [](Self self, const Layer& layer) { return self.get().rows_of(layer); }, "layer"_a)
      .def(
          "note", [](Self self, const StepNote& note) { self.get().note(note); }, "note"_a)
      .def(
          "price", [](Self self, const Conditioning& candidate) { return self.get().price(candidate); },
          "candidate"_a)
      .def(
          "error",
          [](Self self, const Conditioning& candidate, bool round_weights) {
            check_conditioning(candidate, self.get());
            return self.get().error(candidate, round_weights);
          },
          "candidate"_a, "round_weights"_a = true)
      .def(
          "error",
          [](Self self, const Layer& layer, const Tensor& values, const MaybeTensor& offset) {
            return settled(self, "error").error(layer, values, or_undefined(offset));
          },
          "layer"_a, "values"_a, "offset"_a = py::none())
      .def("moments", [](Self self) { return settled(self, "moments").moments(); })
      .def(
          "rounded", [](Self self, Layer& layer) { return settled(self, "rounded").rounded(layer); },
          "layer"_a)
      .def(
          "set_rounded",
          [](Self self, Layer& layer, const Tensor& values, const Scaling& scaling) {
            settled(self, "set_rounded").set_rounded(layer, values, scaling);
          },
          "layer"_a, "values"_a, "scaling"_a);
}

void bind_model_fit(py::module_& module) {
  using Self = const LentModelFit&;
  py::classh<LentModelFit>(module, "ModelFit", "The whole model as steps see it.")
      .def_property_readonly(
          "model", [](Self self) { return &self.get().model; }, py::return_value_policy::reference)
      .def_property_readonly("fitted", [](Self self) { return self.get().fitted; })
      .def_property_readonly("held_out", [](Self self) { return self.get().held_out; })
      .def("groups",
           [](Self self) {
             std::vector<HeldGroup> groups;
             for (Group& group : self.get().model.groups())
               groups.push_back({std::move(group), python_model(self.get().model)});
             return groups;
           })
      .def(
          "note", [](Self self, const StepNote& note) { self.get().note(note); }, "note"_a)
      .def(
          "error",
          [](Self self, const py::typing::Callable<bool(Site)>& chosen) {
            const py::object model = python_model(self.get().model);
            return self.get().error([&](const Site& site) {
              const py::gil_scoped_acquire gil;
              return static_cast<bool>(py::bool_(chosen(part_of(model, &site))));
            });
          },
          "chosen"_a);
}

void register_python_step(const std::string& name, const py::typing::Callable<Step()>& factory) {
  // The registry outlives the interpreter, so it must never drop this reference.
  const py::handle kept = factory.inc_ref();
  register_step(name, [kept, name] {
    const py::gil_scoped_acquire gil;
    const py::object made = kept();
    if (!py::isinstance<Step>(made))
      fail("the step '{}' must be a wrapq.Step, not {}.", name, std::string(py::repr(made)));
    return made.cast<std::shared_ptr<Step>>();
  });
}

}  // namespace

void bind_steps(py::module_& module) {
  bind_notes(module);
  bind_group_values(module);
  bind_group_fit(module);
  bind_model_fit(module);
  py::classh<Step, PythonStep>(
      module, "Step", "An algorithm that changes how a model is rounded, and not its float function.")
      .def(py::init_alias<>())
      .def(
          "begin", [](Step&, const LentModelFit&) {}, "fit"_a, "Before any group.")
      .def(
          "on_group", [](Step&, const LentGroupFit&) {}, "fit"_a,
          "For each group, in the order in which they run.")
      .def(
          "end", [](Step&, const LentModelFit&) {}, "fit"_a, "After all groups, and before ranges are set.")
      .def(
          "survey", [](Step&, const LentModelFit&, const Progress&) {}, "fit"_a, "progress"_a,
          "After every step's `begin`, and again in a resumed run. It changes nothing.")
      .def(
          "tune", [](Step&, const LentModelFit&, const Progress&) {}, "fit"_a, "progress"_a,
          "After ranges are set.")
      .attr("phase") = "correction";
  module.def("register_step", &register_python_step, "name"_a, "factory"_a);
  py::classh<Peers, PythonPeers>(module, "Peers",
                                 "The processes that share one calibration. This one is alone.")
      .def(py::init<>())
      .def("rank", &Peers::rank)
      .def("size", &Peers::size)
      .def("gather", &Peers::gather, "own"_a, "Every process's tensors, by rank.")
      .def("sum", &Peers::sum, "own"_a, "The sum of every process's tensor.");
}

}  // namespace wrapq::python
