#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "wrapq/core/files.h"
#include "wrapq/core/observer.h"

namespace wrapq {

/// The contents of one safetensors file.
struct Safetensors {
  TensorMap tensors;
  std::map<std::string, std::string> metadata;
};

/// Maps the file, so that a tensor is read when it is used. Writes to the tensors never reach the file.
WRAPQ_API Safetensors read_safetensors(const std::filesystem::path& path);

/// Writes tensors of any strides and device. The same contents give the same bytes, whole or not at all.
WRAPQ_API void write_safetensors(const std::filesystem::path& path, const Safetensors& contents);
/// The same, into a file that the caller commits.
WRAPQ_API void write_safetensors(AtomicFile& file, const Safetensors& contents);

}  // namespace wrapq
