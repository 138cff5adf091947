// A reader may refuse its input with a wrapq::Error. Any other exception, like a crash, is a finding.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string_view>

#include "support/scratch_folder.h"
#include "wrapq/core/error.h"

/// Each fuzzer defines this.
void read_input(std::string_view input);

/// Writes a file in a folder that lasts as long as the fuzzer.
inline std::filesystem::path file_holding(const std::filesystem::path& name, std::string_view bytes) {
  static const wrapq::ScratchFolder folder;
  std::ofstream(folder / name, std::ios::binary) << bytes;
  return folder / name;
}

// NOLINTNEXTLINE(misc-definitions-in-headers, readability-identifier-naming): libFuzzer's entry
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    read_input({reinterpret_cast<const char*>(data), size});
  } catch (const wrapq::Error&) {  // NOLINT(bugprone-empty-catch)
  }
  return 0;
}
