// What can be read from a quantized ONNX file.
#include "bindings.h"

#ifdef WRAPQ_WITH_ONNX
#include "wrapq/onnx/inspect.h"

namespace wrapq::python {
namespace {

template <class Report>
py::class_<Report> report_class(py::module_& module, const char* name, const char* doc) {
  py::class_<Report> bound(module, name, doc);
  bound.def("to_string", &Report::to_string)
      .def("to_json", &Report::to_json)
      .def("__repr__", &Report::to_string);
  return bound;
}

void bind_inspection(py::module_& module) {
  py::class_<QuantizedTensor>(module, "QuantizedTensor", "One tensor that a file rounds.")
      .def_readonly("name", &QuantizedTensor::name)
      .def_readonly("kind", &QuantizedTensor::kind)
      .def_readonly("type", &QuantizedTensor::type)
      .def_readonly("granularity", &QuantizedTensor::granularity)
      .def_readonly("group_size", &QuantizedTensor::group_size)
      .def_readonly("symmetric", &QuantizedTensor::symmetric)
      .def_readonly("dynamic", &QuantizedTensor::dynamic)
      .def_property_readonly("scale", [](const QuantizedTensor& self) { return or_none(self.scale); });
  report_class<Inspection>(module, "Inspection", "How an ONNX file is quantized.")
      .def_property_readonly("groups",
                             [](const Inspection& self) {
                               return py::typing::Dict<py::str, py::int_>(py::dict(py::cast(self.groups())));
                             })
      .def_property_readonly("summary", &Inspection::summary)
      .def_readonly("producer", &Inspection::producer)
      .def_readonly("opset", &Inspection::opset)
      .def_readonly("quantize_nodes", &Inspection::quantize_nodes)
      .def_readonly("dequantize_nodes", &Inspection::dequantize_nodes)
      .def_readonly("tensors", &Inspection::tensors)
      .def_readonly("float_layers", &Inspection::float_layers)
      .def_readonly("problems", &Inspection::problems)
      .def_readonly("metadata", &Inspection::metadata)
      .def_property_readonly("recipe", [](const Inspection& self) {
        const auto found = self.metadata.find("wrapq.recipe");
        return found == self.metadata.end() ? std::nullopt : std::optional(Recipe::from_json(found->second));
      });
  module.def("inspect", &inspect, "path"_a, Work());
}

void bind_diff(py::module_& module) {
  py::class_<FileDiff::Difference>(module, "Difference", "One place that two files round differently.")
      .def_readonly("place", &FileDiff::Difference::place)
      .def_readonly("first", &FileDiff::Difference::first)
      .def_readonly("second", &FileDiff::Difference::second);
  py::class_<FileDiff::ScaleDifference>(module, "ScaleDifference",
                                        "The second file's scale over the first's.")
      .def_readonly("place", &FileDiff::ScaleDifference::place)
      .def_readonly("ratio", &FileDiff::ScaleDifference::ratio);
  report_class<FileDiff>(module, "FileDiff", "What differs between two quantized files of one network.")
      .def_property_readonly("same_layout", &FileDiff::same_layout)
      .def_readonly("layout", &FileDiff::layout)
      .def_readonly("forms", &FileDiff::forms)
      .def_readonly("scales", &FileDiff::scales)
      .def_readonly("matched", &FileDiff::matched);
  module.def("diff", &diff, "first"_a, "second"_a, Work());
}

void bind_recovery(py::module_& module) {
  using Fit = RecoveredRecipe::ObserverFit;
  py::class_<Fit>(module, "ObserverFit", "How well an observer explains a file's scales.")
      .def_readonly("observer", &Fit::observer)
      .def_readonly("options", &Fit::options)
      .def_readonly("error", &Fit::error);
  report_class<RecoveredRecipe>(module, "RecoveredRecipe", "The recipe that gives a file's layout.")
      .def_readonly("recipe", &RecoveredRecipe::recipe)
      .def_readonly("unreproduced", &RecoveredRecipe::unreproduced)
      .def_readonly("observers", &RecoveredRecipe::observers);
  using Path = const std::filesystem::path&;
  module.def("recover_recipe", [](Path path) { return recover_recipe(path); }, "path"_a, Work());
  module.def(
      "recover_recipe",
      [](Path path, const OnnxModel& model, const BatchSource& data, const MaybeProgress& progress) {
        return recover_recipe(path, model, data, interruptible(progress));
      },
      "path"_a, "float_model"_a, "data"_a, "progress"_a, Work());
}

}  // namespace

void bind_inspect(py::module_& module) {
  bind_inspection(module);
  bind_diff(module);
  bind_recovery(module);
}

}  // namespace wrapq::python
#endif
