#include "wrapq/onnx/export.h"

#include <torch/version.h>

#include "onnx/block_formats.h"
#include "onnx/file/contents.h"
#include "onnx/file/marking.h"
#include "onnx/lower.h"
#include "onnx/outline.h"
#include "onnx/rounding.h"
#include "onnx/tidy.h"
#include "onnx/trace/models.h"
#include "onnx/writer.h"
#include "wrapq/core/files.h"
#include "wrapq/wrappers/text/text_model.h"

namespace wrapq {
namespace {

/// Of the names and the metadata that wrapq puts in a file.
constexpr const char* kExportFormatVersion = "1";

/// Tracing a fixed length runs attention at that length, whose memory grows with its square.
constexpr int64_t kLongestFixedLength = 8192;

void check_length(const Model& model, int64_t length) {
  if (dynamic_cast<const DecoderModel*>(&model) == nullptr)
    fail("export_onnx: only a text model takes a length. Give this one an example of {} tokens.", length);
  if (length < 1 || length > kLongestFixedLength) {
    fail(
        "export_onnx: a fixed length is from 1 to {} tokens, not {}. Without one, the file takes any length.",
        kLongestFixedLength, length);
  }
}

void refuse_overwriting(const OnnxModel& model, const std::filesystem::path& path) {
  for (const auto& output : {path, exporting::data_path_for(path)}) {
    for (const auto& input : model.files()) {
      if (std::error_code missing; !std::filesystem::equivalent(input, output, missing)) continue;
      fail("export_onnx: writing '{}' would replace the float model's own file '{}'. Choose another path.",
           output.string(), input.string());
    }
  }
}

exporting::Graph marked_graph(Model& model, const ExportOptions& options) {
  if (auto* file = dynamic_cast<OnnxModel*>(&model))
    return model.preparation() ? exporting::marked_file(file->contents().parts(),
                                                        Target::named(model.preparation()->recipe.target))
                               : file->contents().source.graph;
  if (const auto* decoder = dynamic_cast<DecoderModel*>(&model)) {
    return options.length ? exporting::trace_fixed_text(decoder->text(), *options.length)
                          : exporting::trace_text(decoder->text());
  }

  if (options.outline) return exporting::marked_outline(model, *options.outline);
  if (!options.example) fail("export_onnx: this model needs an example. Pass the arguments of one call.");
  return exporting::trace_example(model, *options.example);
}

}  // namespace

void check_exportable(Model& model, std::optional<int64_t> length) {
  if (length) check_length(model, *length);
  if (!model.preparation()) return;
  const Target& target = Target::named(model.preparation()->recipe.target);
  if (target.keeps_architecture)
    fail("export_onnx: the target {} is no ONNX runtime. Call export_checkpoint.", target.name);
  for (const Layer* layer : model.layers()) {
    const Quantizer* quantizer = layer->weight_site.quantizer.get();
    if (quantizer == nullptr || !quantizer->enabled || quantizer->spec().group_size == 0) continue;
    const bool needs_whole_groups = target.has_few_forms || is_block_format(quantizer->spec());
    if (!needs_whole_groups || layer->weight.size(-1) % quantizer->spec().group_size == 0) continue;
    fail("export_onnx: '{}' has {} inputs, and TensorRT needs whole groups of {}. Skip it.", layer->name,
         layer->weight.size(-1), quantizer->spec().group_size);
  }
  for (const auto* site : model.sites()) {
    if (!site->quantizer || !site->quantizer->enabled) continue;
    exporting::check_form(*site, target);
    if (site->quantizer->spec().float16_scale && dynamic_cast<OnnxModel*>(&model) == nullptr) {
      fail(
          "export_onnx: '{}' has float16 scales, whose arithmetic only an ONNX file simulates. Export the "
          "model in float, and quantize that file.",
          site->name);
    }
  }
}

ExportResult export_onnx(Model& model, const std::filesystem::path& path, const ExportOptions& options) {
  const auto preparation = model.preparation();
  if (preparation && !preparation->converted) {
    fail(
        "export_onnx: the model is prepared but not converted, so it has no scales yet. Call convert first.");
  }
  if (preparation && preparation->training)
    fail("export_onnx: the model is in training. Call end_training first.");
  check_exportable(model, options.length);

  const at::NoGradGuard no_gradients;
  auto* file = dynamic_cast<OnnxModel*>(&model);
  if (file != nullptr) refuse_overwriting(*file, path);
  auto graph = marked_graph(model, options);
  if (graph.proto.name().empty()) graph.proto.set_name("model");
  std::map<std::string, std::string> metadata = {{"wrapq.version", WRAPQ_VERSION},
                                                 {"wrapq.torch_version", TORCH_VERSION},
                                                 {"wrapq.format_version", kExportFormatVersion}};
  int64_t clamped = 0;
  if (preparation) {
    const std::vector<Layer*> layers = model.layers();
    clamped = exporting::lower(graph, {layers.begin(), layers.end()}, preparation->recipe);
    metadata["wrapq.recipe"] = preparation->recipe.to_json();
    if (preparation->data_digest != 0)
      metadata["wrapq.data_digest"] = fmt::format("{:016x}", static_cast<uint64_t>(preparation->data_digest));
  }
  exporting::tidy(graph);

  ExportResult result{
      exporting::write_model(graph, metadata, path, options.max_file_bytes, options.progress)};
  result.clamped = clamped;
  for (const auto& file : result.files) result.bytes += static_cast<int64_t>(regular_file_size(file));
  return result;
}

}  // namespace wrapq
