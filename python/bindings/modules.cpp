// What the package needs to treat any tree of modules as a model: structure, state, training and export.
#include "bindings.h"
#include "wrapq/analysis/quantizer_table.h"
#include "wrapq/core/snapshot.h"
#include "wrapq/core/structure.h"
#include "wrapq/core/training.h"

#ifdef WRAPQ_WITH_ONNX
#include "wrapq/onnx/export.h"
#endif

namespace wrapq::python {

void bind_modules(py::module_& module) {
  module.def("merge_inputs", &merge_inputs, "readers"_a);
  module.def("merge_output", &merge_output, "writer"_a, "reader"_a);
  module.def(
      "fold_batch_norm",
      [](Layer& layer, const std::string& name, const Tensor& mean, const Tensor& variance,
         const MaybeTensor& gain, const MaybeTensor& shift, double epsilon) {
        fold_batch_norm(layer, {name, mean, variance, or_undefined(gain), or_undefined(shift), epsilon});
      },
      "layer"_a, "name"_a, "mean"_a, "variance"_a, "gain"_a, "shift"_a, "epsilon"_a, Work());
  module.def(
      "snapshot",
      [](Model& model) {
        Snapshot taken = snapshot(model);
        return std::pair(std::move(taken.description), std::move(taken.tensors));
      },
      "model"_a, Work());
  module.def(
      "restore",
      [](Model& model, const std::string& description, const TensorMap& tensors) {
        restore(model, {description, tensors});
      },
      "model"_a, "description"_a, "tensors"_a, Work());
  module.def(
      "begin_training", [](Model& model, bool learn_scales) { return begin_training(model, learn_scales); },
      "model"_a, "learn_scales"_a, Work());
  module.def("end_training", [](Model& model) { end_training(model); }, "model"_a, Work());
  module.def("quantizer_table", &quantizer_table, "quantizers"_a);
  module.def("quantizer_table_html", &quantizer_table_html, "quantizers"_a);
#ifdef WRAPQ_WITH_ONNX
  module.def(
      "export_outline",
      [](Model& model, const std::filesystem::path& outline, const std::filesystem::path& path,
         std::optional<int64_t> max_file_bytes, const MaybeProgress& progress) {
        ExportOptions options{.progress = interruptible(progress), .outline = outline};
        if (max_file_bytes) options.max_file_bytes = *max_file_bytes;
        const auto result = export_onnx(model, path, options);
        return std::tuple(result.files, result.bytes, result.clamped);
      },
      "model"_a, "outline"_a, "path"_a, "max_file_bytes"_a, "progress"_a, Work());
#endif
}

}  // namespace wrapq::python
