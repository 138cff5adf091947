#pragma once

#include <filesystem>
#include <optional>

#include "wrapq/core/model.h"

namespace wrapq {

/// Keeps the result of each finished stage of the steps in a folder, so that a killed run can go on.
class Journal {
 public:
  /// Without a folder it keeps nothing. Entries made under another `key` are ignored.
  Journal(std::optional<std::filesystem::path> folder, int64_t key, bool writes);

  /// How many stages in a row, from the first, are there.
  int64_t finished() const;
  void record(int64_t stage, Model& model, const std::vector<Site*>& sites, const std::vector<Layer*>& layers,
              size_t first_note) const;
  void replay(int64_t stage, Model& model) const;

 private:
  std::filesystem::path file(int64_t stage) const;

  std::optional<std::filesystem::path> folder_;
  int64_t key_;
  bool writes_;
};

}  // namespace wrapq
