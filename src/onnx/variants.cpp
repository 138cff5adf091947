#include "wrapq/onnx/variants.h"

#include <algorithm>

#include "onnx/operators.h"
#include "wrapq/core/error.h"
#include "wrapq/core/pipeline.h"

namespace wrapq {
namespace {

void apply_to_bytes(const VariantOptions& options, Spec& spec) {
  if (!options.per_channel) spec.granularity = Granularity::tensor;
  if (options.reduce_range) spec.format.back() = '7';
}

void apply_to_blocks(const VariantOptions& options, Spec& spec) {
  spec.group_size = options.block_size.value_or(spec.group_size);
  if (spec.format == "nf4" && options.quant_type == 0) spec.format = "bnb_fp4";
  if (spec.format == "int4" && !options.symmetric)
    spec = {.format = "uint4", .group_size = spec.group_size, .observer = "mse"};
  if (!exporting::is_packable(spec))
    fail("a block size is a power of two from 16 to 256, and this is {}.", spec.group_size);
}

/// Whether the recipes differ only in what export does.
bool round_alike(Recipe a, const Recipe& b) {
  const bool rounds_bytes = b.inputs.has_value();
  a.preset = b.preset;
  a.float16 = b.float16;
  if (!rounds_bytes) a.skip_ops = b.skip_ops;
  return a == b;
}

}  // namespace

const std::vector<std::pair<std::string, std::string>>& variant_suffixes() {
  static const std::vector<std::pair<std::string, std::string>> suffixes{
      {"fp16", "fp16"}, {"q8", "quantized"}, {"int8", "int8"}, {"uint8", "uint8"},
      {"q4", "q4"},     {"q4f16", "q4f16"},  {"bnb4", "bnb4"}};
  return suffixes;
}

Recipe variant_recipe(const std::string& mode, const VariantOptions& options) {
  std::vector<std::string> modes;
  for (const auto& entry : variant_suffixes()) modes.push_back(entry.first);
  if (std::ranges::find(modes, mode) == modes.end())
    fail("there is no mode '{}'. The nearest are {}.", mode, nearest_names(mode, modes));
  if (options.quant_type != 0 && options.quant_type != 1)
    fail("quant_type is 0 for FP4 or 1 for NF4, and this is {}.", options.quant_type);
  Recipe recipe(mode);
  if (recipe.inputs) {
    apply_to_bytes(options, recipe.weights.value());
    apply_to_bytes(options, recipe.tables.value());
  } else if (recipe.weights) {
    apply_to_blocks(options, *recipe.weights);
    recipe.accuracy_level = options.accuracy_level;
  }
  if (recipe.inputs || recipe.float16) recipe.skip_ops = options.op_block_list;
  recipe.validate();
  return recipe;
}

Variants::Variants(const OnnxModel& model, VariantOptions options, std::vector<Batch> calibration)
    : float_model_(model.float_copy()), options_(std::move(options)), calibration_(std::move(calibration)) {
  for (const auto& entry : variant_suffixes()) variant_recipe(entry.first, options_);
}

ExportResult Variants::write(const std::string& mode, const std::filesystem::path& path,
                             const ExportOptions& options) {
  const Recipe recipe = variant_recipe(mode, options_);
  if (!latest_ || !round_alike(latest_->preparation()->recipe, recipe)) {
    latest_.reset();
    auto model = float_model_->float_copy();
    prepare(*model, recipe);
    if (!calibration_.empty()) calibrate(*model, batch_source(calibration_), options.progress);
    convert(*model, options.progress);
    latest_ = std::move(model);
  }
  latest_->preparation()->recipe = recipe;
  return export_onnx(*latest_, path, options);
}

}  // namespace wrapq
