#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "wrapq/wrappers/text/text_model.h"

namespace wrapq {

/// Throws if `folder` holds a model that is no earlier result of `export_checkpoint`.
WRAPQ_API void check_checkpoint_folder(const std::filesystem::path& folder);

/// Writes a model that was converted for the target compressed-tensors as a folder that transformers and vLLM
/// load. `config` is the text of the float model's config.json. Returns the files.
WRAPQ_API std::vector<std::filesystem::path> export_checkpoint(DecoderModel& model,
                                                               const std::filesystem::path& folder,
                                                               const std::string& config);

inline std::vector<std::filesystem::path> export_checkpoint(const QuantTextModel& model,
                                                            const std::filesystem::path& folder,
                                                            const std::string& config) {
  DecoderModel view(model.ptr());
  return export_checkpoint(view, folder, config);
}

}  // namespace wrapq
