// Studies and the search for a mix of precisions.
#include "wrapq/analysis/study.h"

#include "bindings.h"
#include "function_runtime.h"

namespace wrapq::python {
namespace {

using Write = std::function<void(const std::filesystem::path&)>;
/// Gives a model, the batches to measure it on, and what writes it.
using Quantize =
    std::function<std::tuple<py::object, std::vector<Batch>, std::optional<Write>>(const Recipe&)>;

Subject subject_from(const Quantize& quantize, std::optional<OpenFunction> open,
                     std::optional<ProfileFunction> profile) {
  const auto candidate_for = [quantize](const Recipe& recipe) {
    const py::gil_scoped_acquire gil;
    auto [owner, data, write] = quantize(recipe);
    auto* model = owner.cast<Model*>();
    const auto release = [handle = owner.release()](Model* /*model*/) {
      const py::gil_scoped_acquire gil;
      handle.dec_ref();
    };
    return Subject::Candidate{std::shared_ptr<Model>(model, release), std::move(data),
                              write.value_or(nullptr)};
  };
  return {candidate_for,
          open ? std::make_shared<FunctionRuntime>(*open, profile.value_or(nullptr)) : nullptr};
}

void bind_results(py::module_& module) {
  py::class_<Score>(module, "Score", "A metric's figure, with its 95% interval.")
      .def_readonly("metric", &Score::metric)
      .def_readonly("value", &Score::value)
      .def_readonly("low", &Score::low)
      .def_readonly("high", &Score::high)
      .def_readonly("loss", &Score::loss)
      .def_readonly("margin", &Score::margin);
  py::class_<Trial>(module, "Trial", "The model with some of its quantizers on.")
      .def_readonly("name", &Trial::name)
      .def_readonly("quantizers", &Trial::quantizers)
      .def_readonly("sqnr_db", &Trial::sqnr_db)
      .def_property_readonly("metric", &Trial::metric)
      .def_readonly("scores", &Trial::scores)
      .def_readonly("samples", &Trial::samples)
      .def_readonly("bytes", &Trial::bytes)
      .def_readonly("is_neutral", &Trial::is_neutral)
      .def_readonly("time_share", &Trial::time_share)
      .def_readonly("milliseconds", &Trial::milliseconds);
  using Record = Study::TensorRecord;
  py::class_<Record>(module, "TensorRecord", "One rounded tensor in a study.")
      .def_readonly("name", &Record::name)
      .def_readonly("part", &Record::part)
      .def_readonly("format", &Record::format)
      .def_readonly("sqnr_db", &Record::sqnr_db)
      .def_readonly("low", &Record::low)
      .def_readonly("high", &Record::high)
      .def_readonly("histogram", &Record::histogram);
  py::class_<Study>(module, "Study", "Whether a recipe is worth shipping, and on which parts of the model.")
      .def_readonly("verdict", &Study::verdict)
      .def_readonly("reason", &Study::reason)
      .def_readonly("not_measured", &Study::not_measured)
      .def_readonly("recipe", &Study::recipe)
      .def_readonly("float32", &Study::float32)
      .def_readonly("float16", &Study::float16)
      .def_readonly("everything", &Study::everything)
      .def_readonly("neutral", &Study::neutral)
      .def_readonly("parts", &Study::parts)
      .def_readonly("tensors", &Study::tensors)
      .def_readonly("time_by_op", &Study::time_by_op)
      .def_readonly("most_speedup", &Study::most_speedup)
      .def("to_markdown", &Study::to_markdown)
      .def("to_json", &Study::to_json)
      .def("to_html", &Study::to_html)
      .def("__repr__", &Study::to_markdown)
      .def("_repr_markdown_", &Study::to_markdown);
  py::class_<SearchResult>(module, "SearchResult", "A mix of precisions, and how it did on data kept aside.")
      .def_readonly("recipe", &SearchResult::recipe)
      .def_readonly("checked", &SearchResult::checked)
      .def_readonly("meets_goal", &SearchResult::meets_goal)
      .def_readonly("raised", &SearchResult::raised)
      .def("__repr__", &SearchResult::to_string);
}

}  // namespace

void bind_study(py::module_& module) {
  bind_results(module);
  py::class_<Metric>(module, "Metric", "A measure of a model's float outputs on one sample.")
      .def(py::init(&metric_named), "name"_a)
      .def(py::init<std::string, decltype(Metric::score), bool, double>(), "name"_a, "score"_a,
           "higher_is_better"_a = true, "tolerance"_a = Metric().tolerance)
      .def_readonly("name", &Metric::name);
  py::class_<Subject>(module, "Subject", "A model that can be quantized again and again.")
      .def(py::init(&subject_from), "quantize"_a, "open"_a, "profile"_a);
  py::class_<StudyOptions>(module, "StudyOptions")
      .def(py::init([](PartPatterns parts, bool single_quantizers, std::vector<Metric> metrics,
                       std::optional<double> max_loss, std::optional<double> least_speedup,
                       std::optional<double> max_size, const MaybeProgress& progress) {
             return StudyOptions{std::move(parts),
                                 single_quantizers,
                                 std::move(metrics),
                                 max_loss,
                                 least_speedup.value_or(StudyOptions().least_speedup),
                                 max_size.value_or(0),
                                 interruptible(progress)};
           }),
           "parts"_a, "single_quantizers"_a, "metrics"_a, "max_loss"_a, "least_speedup"_a, "max_size"_a,
           "progress"_a);
  module.def("study", &study, "subject"_a, "recipe"_a, "options"_a, Work());
  module.def("sensitivity", &sensitivity, "model"_a, "data"_a, "options"_a, "worst"_a, Work());
  module.def(
      "search",
      [](const Subject& subject, const Recipe& recipe, std::optional<double> max_loss,
         std::optional<int64_t> max_bytes, const PartPatterns& parts, const std::optional<Metric>& metric,
         const MaybeProgress& progress) {
        return search(subject, recipe, {max_loss, max_bytes, parts, metric, interruptible(progress)});
      },
      "subject"_a, "recipe"_a, "max_loss"_a, "max_bytes"_a, "parts"_a, "metric"_a, "progress"_a, Work());
}

}  // namespace wrapq::python
