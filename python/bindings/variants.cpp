// The variants of a model that Transformers.js loads.
#include "bindings.h"

#ifdef WRAPQ_WITH_ONNX
#include "wrapq/onnx/variants.h"

namespace wrapq::python {

void bind_variants(py::module_& module) {
  using Names = std::vector<std::string>;
  py::class_<VariantOptions>(module, "VariantOptions", "The settings of Transformers.js's own script.")
      .def(py::init<bool, bool, std::optional<int64_t>, bool, int64_t, int64_t, Names>(), py::kw_only(),
           "per_channel"_a = true, "reduce_range"_a = false, "block_size"_a = py::none(),
           "symmetric"_a = true, "accuracy_level"_a = 0, "quant_type"_a = 1, "op_block_list"_a = Names())
      .def_readwrite("per_channel", &VariantOptions::per_channel)
      .def_readwrite("reduce_range", &VariantOptions::reduce_range)
      .def_readwrite("block_size", &VariantOptions::block_size)
      .def_readwrite("symmetric", &VariantOptions::symmetric)
      .def_readwrite("accuracy_level", &VariantOptions::accuracy_level)
      .def_readwrite("quant_type", &VariantOptions::quant_type)
      .def_readwrite("op_block_list", &VariantOptions::op_block_list);
  module.def("variant_suffixes", &variant_suffixes);
  module.def("variant_recipe", &variant_recipe, "mode"_a, "options"_a,
             "The mode's preset, with the options.");
  py::class_<Variants>(module, "Variants", "Writes a float model in any of the modes.")
      .def(py::init<const OnnxModel&, VariantOptions, std::vector<Batch>>(), "model"_a, "options"_a,
           "calibration"_a)
      .def(
          "write",
          [](Variants& self, const std::string& mode, const std::filesystem::path& path,
             std::optional<int64_t> max_file_bytes, const MaybeProgress& progress) {
            ExportOptions options{.progress = interruptible(progress)};
            options.max_file_bytes = max_file_bytes.value_or(options.max_file_bytes);
            const ExportResult result = self.write(mode, path, options);
            return std::tuple(result.files, result.bytes, result.clamped);
          },
          "mode"_a, "path"_a, "max_file_bytes"_a, "progress"_a, Work());
}

}  // namespace wrapq::python
#endif
