#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

#include "wrapq/kernels/api.h"

namespace wrapq {

/// The size in bytes of the regular file at `path`. Anything else there is an error that says what it is.
WRAPQ_API uint64_t regular_file_size(const std::filesystem::path& path);

/// The bytes of a file. One of more than `max_bytes` is refused unread.
WRAPQ_API std::string read_text(const std::filesystem::path& path, uint64_t max_bytes);

/// The file that a model in the folder of `owner` names. Throws if the name, or a link, leads out of that
/// folder. A download cache links `owner` and the file into one other folder, and that is taken.
WRAPQ_API std::filesystem::path file_beside(const std::filesystem::path& owner, const std::string& name);

/// An output file that appears whole or not at all. Until `commit`, what is at its path stays as it was.
class WRAPQ_API AtomicFile {
 public:
  /// Creates the missing parent folders.
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  const std::filesystem::path& path() const { return path_; }
  /// Binary and seekable.
  std::ostream& stream() { return stream_; }
  /// Throws if any write failed, and otherwise moves the file into place.
  void commit();
  /// Commits `part`, which this file refers to, and then this one. The earlier file at this path leaves
  /// first, so a kill can leave none there, but never one beside the wrong part.
  void commit_with(AtomicFile& part);

 private:
  /// Throws if any write failed, and otherwise syncs the bytes to disk.
  void finish();

  std::filesystem::path path_;
  /// Empty once committed.
  std::filesystem::path temporary_;
  std::ofstream stream_;
};

}  // namespace wrapq
