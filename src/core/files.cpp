#include "wrapq/core/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <system_error>

#include "wrapq/core/error.h"

namespace wrapq {
namespace {

namespace fs = std::filesystem;

std::error_code last_file_error() { return {errno != 0 ? errno : EIO, std::generic_category()}; }

void check_written(const fs::path& path, const std::error_code& error) {
  if (error) fail("cannot write '{}': {}.", path.string(), error.message());
}

/// Where the bytes meant for `path` go: through any symbolic link, as with a plain write.
fs::path writable_destination(const fs::path& path) {
  if (path.empty()) fail("cannot write a file with an empty path. Give it a name.");
  std::error_code error;
  const auto status = fs::status(path, error);
  if (status.type() == fs::file_type::none) check_written(path, error);
  if (fs::is_directory(status) || !path.has_filename()) {
    fail("cannot write '{}': it is a folder. Name a file in it.", path.string());
  }
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    fail("cannot write '{}': it is not a regular file. Choose another path.", path.string());
  }
  auto destination = fs::exists(status) ? fs::canonical(path, error) : fs::absolute(path, error);
  check_written(path, error);
  return destination;
}

void sync_to_disk(const fs::path& file, const fs::path& shown) {
  const int descriptor = ::open(file.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) check_written(shown, last_file_error());
  const auto error = ::fsync(descriptor) == 0 ? std::error_code() : last_file_error();
  ::close(descriptor);
  check_written(shown, error);
}

/// The folder of the file, or of what it links to. Links from there are the cache's own affair.
fs::path folder_linked_to(const fs::path& file) {
  const fs::path target = fs::is_symlink(file) ? file.parent_path() / fs::read_symlink(file) : file;
  return fs::canonical(target.parent_path());
}

}  // namespace

uint64_t regular_file_size(const fs::path& path) {
  std::error_code error;
  const auto size = fs::file_size(path, error);
  if (!error) return size;
  if (error == std::errc::no_such_file_or_directory) {
    fail("cannot read '{}': the file is missing. Check the path, or download it again.", path.string());
  }
  if (error == std::errc::is_a_directory)
    fail("cannot read '{}': it is a folder, not a file.", path.string());
  if (error == std::errc::not_supported) fail("cannot read '{}': it is not a regular file.", path.string());
  fail("cannot read '{}': {}.", path.string(), error.message());
}

std::string read_text(const fs::path& path, uint64_t max_bytes) {
  const auto size = regular_file_size(path);
  if (size > max_bytes) {
    fail("cannot read '{}': it has {} bytes, and the limit is {}. Check that it is the right file.",
         path.string(), size, max_bytes);
  }
  std::string text(size, '\0');
  errno = 0;
  if (!std::ifstream(path, std::ios::binary).read(text.data(), std::ssize(text))) {
    fail("cannot read '{}': {}.", path.string(), last_file_error().message());
  }
  return text;
}

fs::path file_beside(const fs::path& owner, const std::string& name) {
  const auto refuse = [&] {
    fail("'{}' names '{}', which lies outside its folder. Put that file beside it.", owner.string(),
         name.c_str());
  };
  const fs::path relative = fs::path(name).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == ".." || name.contains('\0'))
    refuse();
  fs::path file = owner.parent_path() / relative;
  regular_file_size(file);
  const fs::path folder = fs::canonical(fs::absolute(owner).parent_path());
  const fs::path real = fs::canonical(file);
  const bool lies_in_folder = std::ranges::mismatch(folder, real).in1 == folder.end();
  const fs::path cache = folder_linked_to(fs::absolute(owner));
  if (!lies_in_folder && (cache == folder || cache != folder_linked_to(fs::absolute(file)))) refuse();
  return file;
}

AtomicFile::AtomicFile(fs::path path) : path_(std::move(path)) {
  path_ = writable_destination(path_);
  std::error_code error;
  fs::create_directories(path_.parent_path(), error);
  check_written(path_, error);
  // A sibling, since a rename is atomic only within one file system.
  std::random_device random;
  temporary_ = path_.parent_path() / fmt::format(".wrapq-{:08x}{:08x}.tmp", random(), random());
  stream_.open(temporary_, std::ios::binary);
  if (!stream_) check_written(path_, last_file_error());
}

AtomicFile::~AtomicFile() {
  std::error_code ignored;
  if (!temporary_.empty()) fs::remove(temporary_, ignored);
}

void AtomicFile::finish() {
  if (temporary_.empty()) fail("'{}' is already committed. Open another AtomicFile.", path_.string());
  const bool was_open = stream_.is_open();
  if (was_open) stream_.close();
  if (!stream_) check_written(path_, last_file_error());
  if (!was_open) return;
  sync_to_disk(temporary_, path_);
  std::error_code ignored;  // Not every file system has permissions.
  if (const auto old = fs::status(path_, ignored); fs::exists(old))
    fs::permissions(temporary_, old.permissions(), ignored);
}

void AtomicFile::commit() {
  finish();
  std::error_code error;
  fs::rename(temporary_, path_, error);
  check_written(path_, error);
  temporary_.clear();
}

void AtomicFile::commit_with(AtomicFile& part) {
  // Both first, so that a full disk leaves the earlier files in place.
  finish();
  part.finish();
  const fs::path aside = fs::path(temporary_).replace_extension("old");
  std::error_code error;
  fs::rename(path_, aside, error);
  if (error != std::errc::no_such_file_or_directory) check_written(path_, error);
  try {
    part.commit();
  } catch (const Error&) {
    fs::rename(aside, path_, error);
    throw;
  }
  commit();
  fs::remove(aside, error);
}

}  // namespace wrapq
