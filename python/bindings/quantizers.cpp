// Tensor ops, observers, quantizers and their sites.
#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <array>
#include <variant>

#include "bindings.h"
#include "wrapq/core/error.h"
#include "wrapq/observers/entropy.h"
#include "wrapq/observers/moving_average.h"
#include "wrapq/observers/mse.h"
#include "wrapq/observers/percentile.h"

namespace wrapq::python {
namespace {

template <class Number>
using TensorOr = std::variant<Tensor, Number>;

template <class Number>
Tensor tensor_from(const TensorOr<Number>& value, at::TensorOptions options) {
  if (const auto* tensor = std::get_if<Tensor>(&value)) return *tensor;
  return at::scalar_tensor(std::get<Number>(value), options);
}

Tensor scale_for(const Tensor& x, const TensorOr<double>& scale) {
  return tensor_from(scale, at::device(x.device()).dtype(at::kFloat));
}

MaybeTensor zero_point_for(const Tensor& x, const std::optional<TensorOr<int64_t>>& zero_point) {
  if (!zero_point) return std::nullopt;
  return tensor_from(*zero_point, at::device(x.device()).dtype(at::kInt));
}

Range range_from(const TensorOr<double>& low, const TensorOr<double>& high) {
  return {tensor_from(low, at::kFloat).to(at::kFloat), tensor_from(high, at::kFloat).to(at::kFloat)};
}

/// A Range, or a pair of tensors or floats.
using RangeArgument = py::typing::Union<Range, py::typing::Tuple<TensorOr<double>, TensorOr<double>>>;

Range range_of(const py::object& value) {
  if (py::isinstance<Range>(value)) return value.cast<Range>();
  try {
    return std::apply(range_from, value.cast<std::pair<TensorOr<double>, TensorOr<double>>>());
  } catch (const py::cast_error&) {
    fail("a range is a (low, high) pair of tensors or floats, not {}.", std::string(py::repr(value)));
  }
}

/// Binds an op that takes a format and scales, which Python may give as plain numbers.
template <class... Rest, class... Extra>
void bind_rounding(py::module_& module, const char* name, const char* first,
                   Tensor (*op)(const Tensor&, std::string_view, const Tensor&, const MaybeTensor&,
                                std::optional<int64_t>, int64_t, Rest...),
                   const Extra&... extra) {
  module.def(
      name,
      [op](const Tensor& x, const std::string& format, const TensorOr<double>& scale,
           const std::optional<TensorOr<int64_t>>& zero_point, std::optional<int64_t> axis,
           int64_t group_size, Rest... rest) {
        return op(x, format, scale_for(x, scale), zero_point_for(x, zero_point), axis, group_size, rest...);
      },
      py::arg(first), "format"_a, "scale"_a, "zero_point"_a = py::none(), "axis"_a = py::none(),
      "group_size"_a = 0, extra..., Work());
}

void bind_ops(py::module_& module) {
  py::class_<Range>(module, "Range", "Float32 bounds, shaped to broadcast against the tensor.")
      .def(py::init(&range_from), "low"_a, "high"_a)
      .def_readonly("low", &Range::low)
      .def_readonly("high", &Range::high)
      .def("__iter__", [](const Range& self) -> py::typing::Iterator<Tensor> {
        return py::iter(py::make_tuple(self.low, self.high));
      });
  py::class_<Scaling>(module, "Scaling", "Float32 scales, and int32 zero points of the same shape.")
      .def(py::init<Tensor, Tensor>(), "scale"_a, "zero_point"_a)
      .def_readonly("scale", &Scaling::scale)
      .def_readonly("zero_point", &Scaling::zero_point);

  bind_rounding<>(module, "fake_quantize", "x", &fake_quantize,
                  "Rounds x to a format and back, with a straight-through gradient.");
  module.def("fake_quantize", py::overload_cast<const Tensor&, const Spec&, const Scaling&>(&fake_quantize),
             "x"_a, "spec"_a, "scaling"_a, Work());
  bind_rounding<>(module, "quantize_tensor", "x", &quantize_tensor, "The codes of x, one an element.");
  bind_rounding<at::ScalarType>(module, "dequantize_tensor", "codes", &dequantize_tensor,
                                "dtype"_a = at::kFloat, "The values that the codes stand for.");
  module.def("min_max", &min_max, "x"_a, "granularity"_a = Granularity::tensor, "axis"_a = 0,
             "group_size"_a = 0, Work());
  module.attr("HISTOGRAM_BINS") = kHistogramBins;
  module.def("histogram", &histogram, "x"_a, "counts"_a, Work());
  module.def("pack_codes", &pack_codes, "codes"_a, "bits"_a, Work());
  module.def("unpack_codes", &unpack_codes, "packed"_a, "bits"_a, "is_signed"_a, "shape"_a, Work());
  module.def("slice_range", &slice_range, "x"_a, "spec"_a, Work());
  module.def(
      "scaling_for",
      [](const RangeArgument& range, const Spec& spec) { return scaling_for(range_of(range), spec); },
      "range"_a, "spec"_a);
}

/// Lets Python override an observer's methods. The C++ pointer keeps the Python half alive.
template <class Base>
class PythonObserver : public Base, public py::trampoline_self_life_support {
 public:
  using Base::Base;

  void observe(const Tensor& x) override {
    PYBIND11_OVERRIDE_IMPL(void, Base, "observe", x);
    if constexpr (std::is_same_v<Base, Observer>) {
      fail("a subclass of Observer must define observe(self, x).");
    } else {
      Base::observe(x);
    }
  }
  Range range(const Spec& spec) const override {
    if (const py::gil_scoped_acquire gil; const auto method = py::get_override<Base>(this, "range")) {
      return range_of(method(spec));
    }
    if constexpr (std::is_abstract_v<Base>) {
      fail("a subclass of Observer must define range(self, spec).");
    } else {
      return Base::range(spec);
    }
  }
  TensorMap state() const override { PYBIND11_OVERRIDE(TensorMap, Base, state); }
  void merge(const TensorMap& state) override { PYBIND11_OVERRIDE(void, Base, merge, state); }
  void reset() override { PYBIND11_OVERRIDE(void, Base, reset); }
};

template <class Kind, class Base>
auto bind_observer(py::module_& module, const char* name, const char* doc) {
  py::classh<Kind, Base, PythonObserver<Kind>> bound(module, name, doc);
  bound.def(py::init<const Spec&>(), py::arg_v("spec", Spec(), "Spec()"));
  return bound;
}

void register_python_observer(const std::string& name, const py::typing::Callable<Observer(Spec)>& factory) {
  // The registry outlives the interpreter, so it must never drop this reference.
  const py::handle kept = factory.inc_ref();
  register_observer(name, [kept](const Spec& spec) {
    const py::gil_scoped_acquire gil;
    return kept(spec).cast<std::shared_ptr<Observer>>();
  });
}

void bind_observers(py::module_& module) {
  py::classh<Observer, PythonObserver<Observer>>(
      module, "Observer", "Watches tensors and chooses a range. A subclass defines observe and range.")
      .def(py::init<>())
      .def("observe", &Observer::observe, "x"_a, Work())
      .def("range", &Observer::range, "spec"_a, Work())
      .def("state", &Observer::state)
      .def("merge", &Observer::merge, "state"_a)
      .def("reset", &Observer::reset);
  py::classh<HistogramObserver, Observer, PythonObserver<HistogramObserver>>(
      module, "HistogramObserver", "The base of observers that choose a range from the values' distribution.")
      .def(py::init<>())
      .def_property_readonly("counts", [](const HistogramObserver& self) { return or_none(self.counts()); })
      .def("extremes", &HistogramObserver::extremes);
  bind_observer<MinMaxObserver, Observer>(module, "MinMaxObserver", "Covers everything that it saw.")
      .def(
          "widen", [](MinMaxObserver& self, const RangeArgument& range) { self.widen(range_of(range)); },
          "range"_a);
  bind_observer<MovingAverageObserver, Observer>(module, "MovingAverageObserver",
                                                 "Averages the batches' extremes.");
  bind_observer<PercentileObserver, HistogramObserver>(module, "PercentileObserver",
                                                       "Clips the rarest values.");
  bind_observer<EntropyObserver, HistogramObserver>(module, "EntropyObserver",
                                                    "Changes the distribution least.");
  bind_observer<MseObserver, HistogramObserver>(module, "MseObserver", "Gives the least squared error.");
  module.def("register_observer", &register_python_observer, "name"_a, "factory"_a);
  module.def("make_observer", &make_observer, "spec"_a);
}

void bind_quantizer(py::module_& module) {
  py::classh<Quantizer>(module, "Quantizer", "A named place where one tensor is rounded, once it is frozen.")
      .def(py::init<std::string, Spec>(), "name"_a, "spec"_a)
      .def("__call__", &Quantizer::operator(), "x"_a, Work())
      .def("observe", &Quantizer::observe, "x"_a, Work())
      .def("cover", &Quantizer::cover, "values"_a, Work())
      .def("check_finite", &Quantizer::check_finite, Work())
      .def("range", &Quantizer::range, Work())
      .def("reset", &Quantizer::reset, Work())
      .def("freeze", py::overload_cast<>(&Quantizer::freeze), Work())
      .def("freeze", py::overload_cast<Scaling>(&Quantizer::freeze), "scaling"_a, Work())
      .def("quantize", &Quantizer::quantize, "x"_a, Work())
      .def("set_codes", &Quantizer::set_codes, "codes"_a, Work())
      .def("codes", &Quantizer::codes, Work())
      .def("dequantized", &Quantizer::dequantized, "dtype"_a = at::kFloat, Work())
      .def_property_readonly("name", &Quantizer::name)
      .def_property(
          "spec", [](const Quantizer& self) { return self.spec(); }, &Quantizer::set_spec)
      .def_property_readonly("scale", [](const Quantizer& self) { return or_none(self.scale()); })
      .def_property_readonly("zero_point", [](const Quantizer& self) { return or_none(self.zero_point()); })
      .def_property_readonly("scaling", [](const Quantizer& self) { return self.scaling(); })
      .def_property_readonly("observer", &Quantizer::observer)
      .def_property_readonly("has_data", &Quantizer::has_data)
      .def_property_readonly("has_codes", &Quantizer::has_codes)
      .def_property_readonly("frozen", &Quantizer::frozen)
      .def_property(
          "log_gain", [](const Quantizer& self) { return or_none(self.log_gain); },
          [](Quantizer& self, const Tensor& values) {
            if (!self.log_gain.defined() || values.sizes() != self.log_gain.sizes())
              fail("'{}' learns no scale of this shape. Call begin_training first.", self.name());
            self.log_gain = values;
          },
          "While the scale is learned, the logarithm of its factor.")
      .def_readwrite("enabled", &Quantizer::enabled)
      .def_readonly("aliases", &Quantizer::aliases)
      .def("__repr__", [](const Quantizer& self) {
        return fmt::format("Quantizer('{}', {})", self.name(), self.spec().describe());
      });
}

void bind_transforms(py::module_& module) {
  static constexpr std::array<std::string_view, 4> kKinds{"divide", "subtract", "mix", "replace"};
  py::class_<ChannelOp>(module, "ChannelOp",
                        "One change to the last axis of a tensor. A transform is a list of them.")
      .def(py::init([](std::string_view kind, const Tensor& values, int64_t stride) {
             const auto found = std::ranges::find(kKinds, kind);
             if (found == kKinds.end())
               fail("a ChannelOp is 'divide', 'subtract', 'mix' or 'replace', not '{}'.", kind);
             if (values.dim() != (kind == "mix" ? 2 : 1) || values.numel() == 0 || stride < 1) {
               fail(
                   "a ChannelOp takes a value for each channel, or a matrix to mix with, and a stride from "
                   "1.");
             }
             return ChannelOp{static_cast<ChannelOp::Kind>(found - kKinds.begin()),
                              values.detach().to(at::kFloat), stride};
           }),
           "kind"_a, "values"_a, "stride"_a = 1)
      .def_property_readonly("kind",
                             [](const ChannelOp& self) { return kKinds.at(static_cast<size_t>(self.kind)); })
      .def_readonly("values", &ChannelOp::values)
      .def_readonly("stride", &ChannelOp::stride);
  module.def("apply_transform", &apply_transform, "transform"_a, "x"_a, Work());
}

/// Python gets a copy, since the list's entries move as steps add to it.
template <class Owner>
void bind_transform(py::class_<Owner>& owner, const char* name, Transform Owner::* field) {
  owner.def_property(
      name, [field](const Owner& self) { return self.*field; },
      [field](Owner& self, Transform transform) { self.*field = std::move(transform); });
}

void bind_added_bias(py::class_<Layer>& layer, const char* name, Tensor Layer::* field) {
  layer.def_property(
      name, [field](const Layer& self) { return or_none(self.*field); },
      [field, name](Layer& self, const MaybeTensor& values) {
        if (values && (values->dim() != 1 || values->size(0) != self.weight.size(0))) {
          fail("the {} of '{}' has one entry for each of its {} outputs.", name, self.name,
               self.weight.size(0));
        }
        self.*field = values ? values->detach().to(at::kCPU, at::kFloat) : Tensor();
      });
}

void bind_sites(py::module_& module) {
  using MaybeQuantizer = std::optional<std::shared_ptr<Quantizer>>;
  static constexpr std::array kRoles{"weight", "table", "input", "attention",
                                     "cache",  "other", "gain",  "optional"};
  py::class_<Site> site(module, "Site", "A tensor in a model that a recipe may put a quantizer on.");
  site.def_readonly("name", &Site::name)
      .def_property_readonly("role",
                             [](const Site& self) { return kRoles.at(static_cast<size_t>(self.role)); })
      .def_readwrite("clip", &Site::clip, "The bounds that the model clips the tensor to next.")
      .def_readonly("overridden", &Site::overridden, "Whether an override chose the spec.")
      .def_property(
          "quantizer",
          [](const Site& self) { return self.quantizer ? MaybeQuantizer(self.quantizer) : std::nullopt; },
          [](Site& self, const MaybeQuantizer& quantizer) { self.quantizer = quantizer.value_or(nullptr); });
  bind_transform(site, "transform", &Site::transform);
}

void bind_layer(py::module_& module) {
  static constexpr std::array kKinds{"linear", "convolution", "transposed_convolution", "embedding"};
  py::class_<Layer> layer(module, "Layer", "A weighted layer as algorithms see it.");
  layer.def_readonly("name", &Layer::name)
      .def_property_readonly("kind",
                             [](const Layer& self) { return kKinds.at(static_cast<size_t>(self.kind)); })
      .def_readonly("weight", &Layer::weight)
      .def_property_readonly("bias", [](const Layer& self) { return or_none(self.bias); })
      .def_readwrite("is_read_directly", &Layer::is_read_directly)
      .def_readwrite("follows_gain", &Layer::follows_gain)
      .def_readwrite("follows_shift", &Layer::follows_shift)
      .def_readonly("folded_norm", &Layer::folded_norm)
      .def_readonly("input_site", &Layer::input_site)
      .def_readonly("weight_site", &Layer::weight_site)
      .def_readonly("output_site", &Layer::output_site)
      .def_property_readonly("is_transformed", &Layer::is_transformed)
      .def("float_weight", &Layer::float_weight, "device"_a = py::none(),
           "In float32, as steps have transformed it.")
      .def("float_bias", [](const Layer& self) { return or_none(self.float_bias()); })
      .def("corrected_bias", [](const Layer& self) { return or_none(self.corrected_bias()); })
      .def("can_divide_outputs", &Layer::can_divide_outputs)
      .def("divide_outputs", &Layer::divide_outputs, "factor"_a)
      .def(
          "observe_weight",
          [](Layer& self, const Tensor& values) {
            if (!self.weight_site.quantizer) fail("'{}' keeps its weight in float.", self.name);
            self.observe_weight(values);
          },
          "values"_a, "Shows a weight to its quantizer, with the room that the target's kernels need.");
  bind_transform(layer, "input_transform", &Layer::input_transform);
  bind_transform(layer, "output_transform", &Layer::output_transform);
  bind_added_bias(layer, "bias_offset", &Layer::bias_offset);
  bind_added_bias(layer, "bias_correction", &Layer::bias_correction);
  layer.def_property_readonly(
      "curvature", [](const Layer& self) { return self.sensitivity.curvature; },
      "While steps run, what `weigh` found: square blocks along the diagonal of [out, out].");
}

}  // namespace

void bind_quantizers(py::module_& module) {
  bind_ops(module);
  bind_observers(module);
  bind_quantizer(module);
  bind_transforms(module);
  bind_sites(module);
  bind_layer(module);
}

}  // namespace wrapq::python
