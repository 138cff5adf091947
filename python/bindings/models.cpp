// Models as algorithms see them, and what is done with them: the pipeline, comparison and files.
#include "bindings.h"
#include "wrapq/analysis/compare.h"
#include "wrapq/analysis/verdict.h"
#include "wrapq/core/files.h"
#include "wrapq/core/safetensors.h"
#include "wrapq/serving/compressed_tensors.h"
#include "wrapq/wrappers/text/text_model.h"

namespace wrapq::python {
namespace {

using NamedWrappers = std::vector<std::pair<std::string, std::shared_ptr<Wrapper>>>;

/// A tree of Python modules. C++ sees only its wrappers, so Python says which layers are left bare.
class ShellModel : public ModuleModel {
 public:
  ShellModel(const NamedWrappers& roots, Forward forward, std::vector<std::string> bare)
      : ModuleModel({roots.begin(), roots.end()}, std::move(forward)), bare_(std::move(bare)) {}

  std::vector<std::string> bare_layers() override { return bare_; }
  bool drops_folded_norms() const override { return true; }
  std::vector<ChannelSpace> channel_spaces() override { return spaces; }

  std::vector<ChannelSpace> spaces;

 private:
  std::vector<std::string> bare_;
};

void bind_views(py::module_& module) {
  constexpr auto kInternal = py::return_value_policy::reference_internal;
  py::class_<Batch>(module, "Batch", "The tensors of one call.")
      .def(py::init<std::vector<Tensor>, TensorMap>(), "args"_a, "kwargs"_a)
      .def_readonly("args", &Batch::args)
      .def_readonly("kwargs", &Batch::kwargs);
  py::class_<Model>(module, "Model", "What algorithms need of a model, whichever framework runs it.")
      .def("sites", &Model::sites, kInternal)
      .def("layers", &Model::layers, kInternal)
      .def("bare_layers", &Model::bare_layers)
      .def("run", &Model::run, "batch"_a, Work())
      .def("split", &Model::split, "batch"_a, Work(), "The samples in a batch, without their padding.")
      .def_property_readonly("recipe",
                             [](Model& self) {
                               const auto preparation = self.preparation();
                               return preparation ? std::optional(preparation->recipe) : std::nullopt;
                             })
      .def_property_readonly("stepped",
                             [](Model& self) { return self.preparation() && self.preparation()->stepped; })
      .def_property_readonly("training",
                             [](Model& self) { return self.preparation() && self.preparation()->training; })
      .def_property_readonly("converted",
                             [](Model& self) { return self.preparation() && self.preparation()->converted; });
  py::class_<ShellModel, Model>(module, "ModuleModel", "Named wrappers, and a function that runs them.")
      .def(py::init<const NamedWrappers&, ModuleModel::Forward, std::vector<std::string>>(), "roots"_a,
           "forward"_a, "bare_layers"_a)
      .def(
          "add_channel_space",
          [](ShellModel& self, std::vector<Layer*> writers, std::vector<Layer*> readers) {
            self.spaces.push_back({std::move(writers), std::move(readers)});
          },
          "writers"_a, "readers"_a);

  const SamplingOptions defaults;
  py::class_<SamplingOptions>(module, "SamplingOptions",
                              "How much text a model samples, and from which seed.")
      .def(py::init<int64_t, int64_t, uint64_t>(), "samples"_a = defaults.samples,
           "length"_a = defaults.length, "seed"_a = defaults.seed)
      .def_readwrite("samples", &SamplingOptions::samples)
      .def_readwrite("length", &SamplingOptions::length)
      .def_readwrite("seed", &SamplingOptions::seed);
  py::class_<DecoderModel, Model>(module, "DecoderModel", "A text model as a Model.")
      .def(py::init<const std::shared_ptr<QuantTextModelImpl>&>(), "model"_a)
      .def_readwrite("sampling", &DecoderModel::sampling);
  module.def(
      "sample_text",
      [](QuantTextModelImpl& model, const SamplingOptions& options, const MaybeProgress& progress) {
        return sample_text(model, options, interruptible(progress));
      },
      "model"_a, "options"_a, "progress"_a, Work());
}

void bind_pipeline(py::module_& module) {
  module.def(
      "prepare",
      [](Model& model, const Recipe& recipe, const ModuleClasses& classes) {
        prepare(model, recipe, classes);
      },
      "model"_a, "recipe"_a, "classes"_a = ModuleClasses(), Work());
  module.def(
      "calibrate",
      [](Model& model, const std::optional<BatchSource>& data, const MaybeProgress& progress,
         const std::optional<std::filesystem::path>& resume,
         const std::optional<std::shared_ptr<Peers>>& peers, std::optional<at::Device> device) {
        calibrate(model, data.value_or(nullptr), interruptible(progress),
                  {resume, peers.value_or(nullptr), device});
      },
      "model"_a, "data"_a, "progress"_a, "resume"_a = py::none(), "peers"_a = py::none(),
      "device"_a = py::none(), Work());
  module.def(
      "convert", [](Model& model, const MaybeProgress& progress) { convert(model, interruptible(progress)); },
      "model"_a, "progress"_a, Work());
  module.def("quantizers", [](Model& model) { return quantizers(model); }, "model"_a);
  module.def("needs_data", &needs_data, "model"_a);
  using Path = const std::filesystem::path&;
  module.def(
      "save", [](Model& model, Path folder, const TensorMap& floats) { save(model, folder, floats); },
      "model"_a, "folder"_a, "floats"_a, Work());
  module.def(
      "load", [](Path folder, Model& model, const TensorMap& floats) { load(folder, model, floats); },
      "folder"_a, "model"_a, "floats"_a, Work());
  module.def("check_checkpoint_folder", &check_checkpoint_folder, "folder"_a);
  module.def(
      "export_checkpoint",
      [](DecoderModel& model, Path folder, const std::string& config) {
        return export_checkpoint(model, folder, config);
      },
      "model"_a, "folder"_a, "config"_a, Work());
}

void bind_comparison(py::module_& module) {
  py::class_<Comparison>(module, "Comparison", "How far a quantized output is from the float one.")
      .def_readonly("name", &Comparison::name)
      .def_readonly("peir", &Comparison::peir,
                    "max|quantized - float| / (max float - min float), a fraction.")
      .def_readonly("mean_abs_diff", &Comparison::mean_abs_diff)
      .def_readonly("max_abs_diff", &Comparison::max_abs_diff)
      .def_readonly("sqnr_db", &Comparison::sqnr_db)
      .def_readonly("cosine", &Comparison::cosine)
      .def_readonly("elements", &Comparison::elements)
      .def_readonly("non_finite", &Comparison::non_finite)
      .def_readonly("others", &Comparison::others, "The model's further outputs.")
      .def_property_readonly("points",
                             [](const Comparison& self) {
                               std::vector<std::pair<double, double>> points;
                               points.reserve(self.points.size());
                               for (const auto& point : self.points)
                                 points.emplace_back(point.expected, point.actual);
                               return points;
                             })
      .def("to_string", &Comparison::to_string)
      .def("to_html", &Comparison::to_html)
      .def("to_json", &Comparison::to_json)
      .def("__repr__", &Comparison::to_string)
      .def("_repr_html_", &Comparison::to_html);
  py::class_<Comparator>(module, "Comparator", "Compares named outputs over any number of batches.")
      .def(py::init<>())
      .def(
          "add",
          [](Comparator& self, const std::string& name, const Tensor& expected, const Tensor& actual,
             const MaybeTensor& real) { self.add(name, expected, actual, or_undefined(real)); },
          "name"_a, "expected"_a, "actual"_a, "real"_a = py::none(), Work())
      .def("result", &Comparator::result, Work());
  module.def(
      "compare",
      [](const Tensor& expected, const Tensor& actual, const MaybeTensor& real) {
        return compare(expected, actual, or_undefined(real));
      },
      "expected"_a, "actual"_a, "real"_a, Work());
}

using TensorErrors = std::vector<std::tuple<std::string, std::string, double>>;
using PerplexityState = std::optional<std::tuple<double, double, double>>;
using PredictionsState = std::optional<std::tuple<double, double, int64_t, PerplexityState>>;
using VerdictState =
    std::tuple<int, int64_t, double, double, int64_t, PredictionsState, TensorErrors, size_t>;

/// A model may keep its verdict, which must then be copied and pickled along with it.
VerdictState verdict_state(const Verdict& self) {
  TensorErrors tensors;
  for (const auto& tensor : self.tensors) tensors.emplace_back(tensor.name, tensor.format, tensor.sqnr_db);
  PredictionsState predictions;
  if (const auto& own = self.predictions) {
    PerplexityState perplexity;
    if (const auto& found = own->perplexity)
      perplexity.emplace(found->reference, found->quantized, found->margin);
    predictions.emplace(own->kl, own->top1_agreement, own->tokens, perplexity);
  }
  return {static_cast<int>(self.source),
          self.samples,
          self.sqnr_db,
          self.cosine,
          self.non_finite,
          predictions,
          tensors,
          self.worst_tensors.size()};
}

Verdict verdict_from_state(const VerdictState& state) {
  const auto& [source, samples, sqnr_db, cosine, non_finite, predictions, tensors, worst] = state;
  Verdict self{static_cast<Verdict::Source>(source), samples, sqnr_db, cosine, non_finite};
  for (const auto& [name, format, sqnr] : tensors) self.tensors.push_back({name, format, sqnr});
  self.worst_tensors = self.tensors;
  self.worst_tensors.resize(worst);
  if (predictions) {
    const auto& [kl, agreement, tokens, perplexity] = *predictions;
    self.predictions = Verdict::Predictions{kl, agreement, tokens};
    if (perplexity) self.predictions->perplexity = std::make_from_tuple<Verdict::Perplexity>(*perplexity);
  }
  return self;
}

void bind_verdict(py::module_& module) {
  py::class_<Verdict::TensorError>(module, "TensorError",
                                   "What one quantizer alone does to its tensor's typical row.")
      .def_readonly("name", &Verdict::TensorError::name)
      .def_readonly("format", &Verdict::TensorError::format)
      .def_readonly("sqnr_db", &Verdict::TensorError::sqnr_db);
  py::class_<Verdict::Perplexity>(module, "Perplexity", "Of the float and the quantized model.")
      .def_readonly("reference", &Verdict::Perplexity::reference)
      .def_readonly("quantized", &Verdict::Perplexity::quantized)
      .def_property_readonly("rise", &Verdict::Perplexity::rise, "A fraction.")
      .def_readonly("margin", &Verdict::Perplexity::margin, "How much of the rise may be chance.");
  const auto predicted = [](auto field) {
    return [field](const Verdict& self) {
      return self.predictions ? std::optional(*self.predictions.*field) : std::nullopt;
    };
  };
  py::class_<Verdict>(module, "Verdict", "How much of a model its quantization has kept.")
      .def_property_readonly("grade", [](const Verdict& self) { return grade_name(self.grade()); })
      .def_property_readonly("headline", &Verdict::headline)
      .def_property_readonly("source", [](const Verdict& self) { return source_name(self.source); })
      .def_readonly("samples", &Verdict::samples)
      .def_readonly("sqnr_db", &Verdict::sqnr_db)
      .def_readonly("cosine", &Verdict::cosine)
      .def_readonly("non_finite", &Verdict::non_finite)
      .def_property_readonly("tokens", predicted(&Verdict::Predictions::tokens))
      .def_property_readonly("kl", predicted(&Verdict::Predictions::kl))
      .def_property_readonly("top1_agreement", predicted(&Verdict::Predictions::top1_agreement))
      .def_property_readonly(
          "perplexity",
          [](const Verdict& self) { return self.predictions ? self.predictions->perplexity : std::nullopt; })
      .def_readonly("tensors", &Verdict::tensors)
      .def_readonly("worst_tensors", &Verdict::worst_tensors)
      .def("to_string", &Verdict::to_string)
      .def("to_json", &Verdict::to_json)
      .def("__repr__", &Verdict::to_string)
      .def(py::pickle(&verdict_state, &verdict_from_state));
  module.def(
      "verdict",
      [](Model& model, const std::optional<BatchSource>& data, const MaybeProgress& progress) {
        return verdict(model, data.value_or(nullptr), interruptible(progress));
      },
      "model"_a, "data"_a, "progress"_a, Work());
}

void bind_files(py::module_& module) {
  using Metadata = std::map<std::string, std::string>;
  py::class_<Safetensors>(module, "Safetensors", "The contents of one safetensors file.")
      .def(py::init<TensorMap, Metadata>(), "tensors"_a, "metadata"_a = Metadata())
      .def_readonly("tensors", &Safetensors::tensors)
      .def_readonly("metadata", &Safetensors::metadata);
  module.def("read_safetensors", &read_safetensors, "path"_a, Work());
  module.def("write_safetensors",
             py::overload_cast<const std::filesystem::path&, const Safetensors&>(&write_safetensors),
             "path"_a, "contents"_a, Work());
  module.def("file_beside", &file_beside, "owner"_a, "name"_a);
  module.def(
      "read_text",
      [](const std::filesystem::path& path, uint64_t max_bytes) {
        return py::bytes(read_text(path, max_bytes));
      },
      "path"_a, "max_bytes"_a);
}

}  // namespace

void bind_models(py::module_& module) {
  bind_views(module);
  bind_steps(module);
  bind_pipeline(module);
  bind_comparison(module);
  bind_verdict(module);
  bind_files(module);
  bind_onnx(module);
  bind_modules(module);
}

}  // namespace wrapq::python
