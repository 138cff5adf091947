#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "wrapq/onnx/export.h"
#include "wrapq/onnx/model.h"

namespace wrapq {

/// The settings of Transformers.js's own script.
struct VariantOptions {
  /// Of 8-bit weights.
  bool per_channel = true;
  /// Gives those 7 bits.
  bool reduce_range = false;
  /// Of 4-bit weights. Unset: 32, or 64 for bnb4.
  std::optional<int64_t> block_size;
  /// Of q4 and q4f16.
  bool symmetric = true;
  int64_t accuracy_level = 0;
  /// Of bnb4: 1 for NF4, and 0 for FP4.
  int64_t quant_type = 1;
  /// The op types that the 8-bit modes and float16 leave alone.
  std::vector<std::string> op_block_list;
};

/// Each mode, with what Transformers.js expects at the end of its file's name.
WRAPQ_API const std::vector<std::pair<std::string, std::string>>& variant_suffixes();

/// The mode's preset, with the options.
WRAPQ_API Recipe variant_recipe(const std::string& mode, const VariantOptions& options = {});

/// Writes a float model in any of the modes. With calibration data, the steps run.
class WRAPQ_API Variants {
 public:
  explicit Variants(const OnnxModel& model, VariantOptions options = {}, std::vector<Batch> calibration = {});

  /// A mode that rounds as the one before it did is only written.
  ExportResult write(const std::string& mode, const std::filesystem::path& path,
                     const ExportOptions& options = {});

 private:
  std::unique_ptr<OnnxModel> float_model_;
  VariantOptions options_;
  std::vector<Batch> calibration_;
  std::unique_ptr<OnnxModel> latest_;
};

}  // namespace wrapq
