#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/hash.h>

#include <algorithm>

#include "core/holding_out.h"
#include "core/patterns.h"
#include "core/rows.h"
#include "onnx/block_formats.h"
#include "onnx/file/contents.h"
#include "onnx/file/feeds.h"
#include "wrapq/core/error.h"
#include "wrapq/core/pipeline.h"

namespace wrapq {
namespace {

using exporting::FileLayer;
using exporting::Name;
using exporting::Node;
using exporting::Place;

/// The first with a scale for each channel.
constexpr int64_t kLeastOpset = 13;

std::vector<Tensor> floats_among(const std::vector<std::pair<std::string, Tensor>>& outputs) {
  std::vector<Tensor> floats;
  for (const auto& output : outputs) {
    if (output.second.is_floating_point()) floats.push_back(output.second);
  }
  return floats;
}

std::string float_reason(const Layer& layer, const Preparation& preparation) {
  const Site& input = layer.input_site;
  const auto is_skipped = [&](const Site& site) {
    return std::ranges::any_of(preparation.recipe.skip,
                               [&](const std::string& pattern) { return pattern_covers(pattern, site); });
  };
  if (!layer.weight_site.quantizer)
    return is_skipped(layer.weight_site) ? "the recipe skips it" : "the recipe leaves its weight in float";
  if (!layer.weight_site.quantizer->enabled) return "its weight's quantizer is switched off";
  if (layer.kind == Layer::Kind::embedding || !preparation.recipe.inputs) return "";
  if (input.quantizer && input.quantizer->enabled) return "";
  if (!input.quantizer && preparation.recipe.inputs->dynamic && layer.kind != Layer::Kind::linear)
    return "its input stays in float, since a dynamic convolution is slower than a float one";
  if (input.quantizer)
    return input.quantizer->frozen() ? "its input's quantizer is switched off"
                                     : "no calibration batch reached it";
  return is_skipped(input) ? "the recipe skips its input"
                           : "its input stays in float, since rounding harms it most";
}

}  // namespace

bool is_quantized_op(std::string_view op) {
  return op.contains("uantize") || op.contains("Integer") || op.starts_with("QLinear") ||
         op == "MatMulNBits" || op == "MatMulBnb4" || op == "QGemm" || op == "QAttention";
}

OnnxModel::Contents::Contents(exporting::Source read, std::shared_ptr<Runtime> runtime)
    : source(std::move(read)), runtime(std::move(runtime)), sessions(source.graph, this->runtime) {
  for (const auto& input : source.graph.proto.input()) inputs.push_back(exporting::describe(input));
  for (const auto& output : source.graph.proto.output()) outputs.push_back(exporting::describe(output));
}

exporting::Parts& OnnxModel::Contents::parts() {
  if (parts_) return *parts_;
  exporting::for_each_node(source.graph.proto.node(), [&](const Node& node) {
    // Without a runtime the graph is only being read, and is what is left of a quantized one.
    if (!runtime || !is_quantized_op(node.op_type())) return;
    fail("'{}' is already quantized: its node '{}' is a {}. Give the float model instead.",
         source.files.front().string(), node.name(), node.op_type());
  });
  const c10::InferenceMode ordinary_tensors(false);
  return parts_.emplace(source.graph, runtime.get());
}

OnnxModel::OnnxModel(const std::filesystem::path& path, std::shared_ptr<Runtime> runtime) {
  if (!runtime) fail("OnnxModel needs a runtime to compute in.");
  const c10::InferenceMode ordinary_tensors(false);
  contents_ = std::make_unique<Contents>(exporting::read_model(path, kLeastOpset), std::move(runtime));
}

OnnxModel::OnnxModel(std::unique_ptr<Contents> contents) : contents_(std::move(contents)) {}

OnnxModel::~OnnxModel() = default;

std::unique_ptr<OnnxModel> OnnxModel::float_copy() const {
  return std::make_unique<OnnxModel>(std::make_unique<Contents>(contents_->source, contents_->runtime));
}

const std::vector<std::filesystem::path>& OnnxModel::files() const { return contents_->source.files; }

const std::vector<OnnxValue>& OnnxModel::inputs() const { return contents_->inputs; }

const std::vector<OnnxValue>& OnnxModel::outputs() const { return contents_->outputs; }

std::vector<Site*> OnnxModel::sites() { return contents_->parts().sites; }

std::vector<Layer*> OnnxModel::layers() {
  std::vector<Layer*> layers;
  for (FileLayer& found : contents_->parts().layers) layers.push_back(&found.layer);
  return layers;
}

std::vector<std::string> OnnxModel::bare_layers() {
  std::vector<std::string> names;
  for (const auto& layer : contents_->parts().bare) names.push_back(layer.name);
  return names;
}

void OnnxModel::place_for_target(const Target& target, const SiteFilter& is_skipped) {
  for (Site* site : sites()) {
    if (!site->quantizer || !is_block_format(site->quantizer->spec())) continue;
    const std::string spec = site->quantizer->spec().describe();
    for (Site* other : sites()) other->quantizer.reset();
    fail(
        "prepare: '{}' is {}, which ONNX Runtime cannot run, and a file is simulated there. Quantize the "
        "PyTorch module instead.",
        site->name, spec);
  }
  exporting::place_for_target(contents_->parts(), target, is_skipped);
}

void OnnxModel::set_preparation(std::shared_ptr<Preparation> preparation) {
  preparation_ = std::move(preparation);
  if (!preparation_ || preparation_->converted) return;
  const std::vector<std::string>& ops = preparation_->recipe.skip_ops;
  for (FileLayer& found : contents_->parts().layers) {
    Layer& layer = found.layer;
    const bool has_bytes =
        layer.weight_site.quantizer && Format::named(layer.weight_site.quantizer->spec().format).bits > 4;
    if (!has_bytes || std::ranges::find(ops, found.node->op_type()) == ops.end()) continue;
    for (Site* site : {&layer.input_site, &layer.weight_site, &layer.output_site}) site->quantizer.reset();
  }
}

std::vector<OnnxNode> OnnxModel::nodes() {
  if (!preparation_) fail("nodes: the model is not prepared. Call prepare first.");
  const exporting::Parts& parts = contents_->parts();
  std::unordered_map<const Node*, OnnxNode> found;
  const auto add = [&](const Node* node, const Site& site) {
    if (site.quantizer && site.quantizer->enabled) found[node].quantizers.push_back(site.quantizer->name());
  };
  for (const Place& place : parts.places) add(place.node, *place.site);
  for (const FileLayer& layer : parts.layers) {
    add(layer.node, layer.layer.weight_site);
    found[layer.node].float_reason = float_reason(layer.layer, *preparation_);
  }
  for (const auto& layer : parts.bare) found[layer.node].float_reason = layer.reason;
  std::vector<OnnxNode> listed;
  for (const Node* node : parts.index.nodes) {
    if (!found.contains(node)) continue;
    listed.push_back({node->name(), node->op_type(), found[node].quantizers, found[node].float_reason});
  }
  return listed;
}

std::vector<std::pair<std::string, Tensor>> OnnxModel::outputs_for(const Batch& batch, bool as_exported) {
  const TensorMap feeds = exporting::feeds_for(inputs(), batch);
  std::vector<Name> names;
  for (const OnnxValue& output : outputs()) {
    if (output.dtype) names.push_back(output.name);
  }
  const c10::NoGradGuard no_gradients;
  exporting::Sessions& sessions = contents_->sessions;
  const std::vector<Tensor> values =
      as_exported ? sessions.run_rounded(contents_->parts(), preparation_->recipe, feeds, names)
                  : sessions.run_float(preparation_ ? &contents_->parts() : nullptr, feeds, names);
  std::vector<std::pair<std::string, Tensor>> named;
  for (size_t i = 0; i < names.size(); ++i) named.emplace_back(names[i], values.at(i));
  return named;
}

std::vector<std::pair<std::string, Tensor>> OnnxModel::forward(const Batch& batch) {
  const bool is_rounded =
      preparation_ && preparation_->converted &&
      (preparation_->recipe.float16 || std::ranges::any_of(contents_->parts().sites, &Site::rounds));
  return outputs_for(batch, is_rounded && Tap::current() == nullptr);
}

std::vector<Tensor> OnnxModel::run(const Batch& batch) { return floats_among(forward(batch)); }

std::vector<Tensor> OnnxModel::run_unrounded(const Batch& batch) {
  const DisabledScope unobserved(preparation_ ? quantizers(*this)
                                              : std::vector<std::shared_ptr<Quantizer>>());
  return floats_among(outputs_for(batch, /*as_exported=*/false));
}

std::vector<Batch> OnnxModel::split(const Batch& batch) {
  if (is_empty_batch(batch)) return {};
  Batch named({}, exporting::feeds_for(inputs(), batch));
  exporting::require_usable(named.kwargs);
  return {std::move(named)};
}

void OnnxModel::observe(const Batch& batch) {
  for (const Batch& sample : split(batch))
    contents_->sessions.run_float(&contents_->parts(), sample.kwargs, {});
}

std::vector<Group> OnnxModel::groups() {
  const exporting::Parts& parts = contents_->parts();
  std::unordered_map<const Layer*, const exporting::Affine*> affines;
  for (const FileLayer& found : parts.layers) {
    if (parts.affines.contains(found.input())) affines[&found.layer] = &parts.affines.at(found.input());
  }
  std::vector<Group> groups = Model::groups();
  for (Group& group : groups) {
    const exporting::Affine* affine = affines[group.layers.front()];
    group.divides_freely = affine != nullptr;
    group.centres_freely = affine != nullptr && affine->shift.node != nullptr;
  }
  return groups;
}

std::vector<ChannelSpace> OnnxModel::channel_spaces() { return contents_->parts().spaces; }

std::string OnnxModel::describe() const {
  // A checkpoint holds only what was quantized, so it must not be loaded into another file of the same shape.
  constexpr int64_t kValuesOfEachLayer = 16;
  std::string values;
  for (const FileLayer& found : contents_->parts().layers) {
    const Tensor stored = contents_->parts().weights.floats(
        found.node->input(found.layer.kind == Layer::Kind::embedding ? 0 : 1));
    const Tensor picked = stored.take(spread_indices(stored.numel(), kValuesOfEachLayer, at::kCPU));
    values.append(static_cast<const char*>(picked.const_data_ptr()), picked.nbytes());
  }
  return "weights " + c10::sha1(values).str();
}

}  // namespace wrapq
