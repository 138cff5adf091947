// ONNX files as models, and export.
#include "bindings.h"
#include "function_runtime.h"

#ifdef WRAPQ_WITH_ONNX
#include "wrapq/onnx/export.h"
#include "wrapq/onnx/model.h"

namespace wrapq::python {
namespace {

void bind_onnx_model(py::module_& module) {
  py::class_<OnnxValue>(module, "OnnxValue", "An input or an output of an ONNX model.")
      .def_readonly("name", &OnnxValue::name)
      .def_readonly("dtype", &OnnxValue::dtype)
      .def_readonly("shape", &OnnxValue::shape);
  py::class_<OnnxNode>(module, "OnnxNode", "A node that has a weight or a quantizer.")
      .def_readonly("name", &OnnxNode::name)
      .def_readonly("op_type", &OnnxNode::op_type)
      .def_readonly("quantizers", &OnnxNode::quantizers)
      .def_readonly("float_reason", &OnnxNode::float_reason);
  py::class_<OnnxModel, Model>(module, "OnnxModel", "An ONNX file as a Model.")
      .def(py::init([](const std::filesystem::path& path, OpenFunction open) {
             const py::gil_scoped_release unlocked;
             return std::make_unique<OnnxModel>(path, std::make_shared<FunctionRuntime>(std::move(open)));
           }),
           "path"_a, "open"_a)
      .def_property_readonly("files", &OnnxModel::files)
      .def_property_readonly("inputs", &OnnxModel::inputs, py::return_value_policy::copy)
      .def_property_readonly("outputs", &OnnxModel::outputs, py::return_value_policy::copy)
      .def("float_copy", &OnnxModel::float_copy)
      .def("nodes", &OnnxModel::nodes)
      .def("forward", &OnnxModel::forward, "batch"_a, Work());
  py::class_<QuantizedNode>(module, "QuantizedNode", "A node that reads a dequantized tensor.")
      .def_readonly("name", &QuantizedNode::name)
      .def_readonly("op_type", &QuantizedNode::op_type)
      .def_readonly("activation", &QuantizedNode::activation)
      .def_readonly("weights", &QuantizedNode::weights)
      .def_readonly("bias", &QuantizedNode::bias);
  module.def("is_quantized_op", &is_quantized_op, "op"_a);
  module.def("quantized_nodes", &quantized_nodes, "path"_a, Work(),
             "The nodes of any tool's ONNX file that read a dequantized tensor.");
}

}  // namespace

void bind_inspect(py::module_& module);
void bind_variants(py::module_& module);

void bind_onnx(py::module_& module) {
  bind_onnx_model(module);
  bind_inspect(module);
  bind_variants(module);
  module.def("check_exportable", &check_exportable, "model"_a, "length"_a, Work());
  module.def(
      "export_onnx",
      [](Model& model, const std::filesystem::path& path, const std::optional<Batch>& example,
         std::optional<int64_t> length, std::optional<int64_t> max_file_bytes,
         const MaybeProgress& progress) {
        ExportOptions options{.example = example, .length = length, .progress = interruptible(progress)};
        if (max_file_bytes) options.max_file_bytes = *max_file_bytes;
        const auto result = export_onnx(model, path, options);
        return std::tuple(result.files, result.bytes, result.clamped);
      },
      "model"_a, "path"_a, "example"_a, "length"_a, "max_file_bytes"_a, "progress"_a, Work());
}

}  // namespace wrapq::python
#else
void wrapq::python::bind_onnx(py::module_& /*module*/) {}
#endif
