#include "wrapq/core/files.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>

#include "support/refusal.h"
#include "support/scratch_folder.h"

namespace wrapq {
namespace {

namespace fs = std::filesystem;

TEST(ReadText, GivesTheExactBytesUpToTheLimit) {
  const ScratchFolder folder;
  const std::string bytes("a\r\n\0\xff", 5);
  EXPECT_EQ(read_text(folder.write("file", bytes), 5), bytes);
  EXPECT_EQ(read_text(folder.write("empty", ""), 0), "");
  EXPECT_REFUSED(read_text(folder / "file", 4), "it has 5 bytes, and the limit is 4");
}

TEST(ReadText, SaysWhatIsThereInstead) {
  const ScratchFolder folder;
  ASSERT_EQ(::mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_REFUSED(read_text(folder / "absent", 9), "absent': the file is missing");
  EXPECT_REFUSED(read_text(folder.path(), 9), "it is a folder");
  EXPECT_REFUSED(read_text(folder / "pipe", 9), "not a regular file");
}

TEST(AtomicFile, AppearsOnCommitInNewFolders) {
  const ScratchFolder folder;
  AtomicFile file(folder / "a/b/file");
  file.stream() << "whole" << std::flush;
  EXPECT_FALSE(fs::exists(folder / "a/b/file"));
  file.commit();
  EXPECT_EQ(read_text(folder / "a/b/file", 9), "whole");
  EXPECT_REFUSED(file.commit(), "already committed");
}

TEST(AtomicFile, LeavesNoTraceWithoutCommit) {
  const ScratchFolder folder;
  AtomicFile(folder.write("file", "old")).stream() << "new";
  EXPECT_EQ(read_text(folder / "file", 9), "old");
  EXPECT_EQ(folder.entries(), 1);
}

TEST(AtomicFile, WritesThroughALinkAndKeepsPermissions) {
  const ScratchFolder folder;
  const auto private_mode = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(folder.write("file", "old"), private_mode);
  fs::create_symlink("file", folder / "link");
  AtomicFile file(folder / "link");
  file.stream() << "new";
  file.commit();
  EXPECT_EQ(read_text(folder / "file", 9), "new");
  EXPECT_EQ(fs::status(folder / "file").permissions(), private_mode);
}

TEST(AtomicFile, KeepsTheOldFileWhenAWriteFails) {
  const ScratchFolder folder;
  {
    AtomicFile file(folder.write("file", "old"));
    rlimit before{};
    ASSERT_EQ(::getrlimit(RLIMIT_FSIZE, &before), 0);
    const rlimit small{1024, before.rlim_max};
    const auto handler = std::signal(SIGXFSZ, SIG_IGN);
    ::setrlimit(RLIMIT_FSIZE, &small);
    file.stream() << std::string(1 << 16, 'x');
    ::setrlimit(RLIMIT_FSIZE, &before);
    std::signal(SIGXFSZ, handler);
    EXPECT_REFUSED(file.commit(), "cannot write");
  }
  EXPECT_EQ(read_text(folder / "file", 9), "old");
  EXPECT_EQ(folder.entries(), 1);
}

TEST(AtomicFile, ReplacesAFileAndItsPart) {
  const ScratchFolder folder;
  fs::permissions(folder.write("model", "old"), fs::perms::owner_read);
  AtomicFile model(folder / "model");
  AtomicFile data(folder.write("data", "old"));
  model.stream() << "model";
  data.stream() << "data";
  model.commit_with(data);
  EXPECT_EQ(read_text(folder / "model", 9) + read_text(folder / "data", 9), "modeldata");
  EXPECT_EQ(fs::status(folder / "model").permissions(), fs::perms::owner_read);
  EXPECT_EQ(folder.entries(), 2);
}

TEST(AtomicFile, KeepsTheOldFileWhenItsPartCannotBeCommitted) {
  const ScratchFolder folder;
  {
    AtomicFile model(folder.write("model", "old"));
    AtomicFile data(folder / "data");
    fs::create_directory(folder / "data");
    EXPECT_REFUSED(model.commit_with(data), "cannot write");
  }
  EXPECT_EQ(read_text(folder / "model", 9), "old");
  EXPECT_EQ(folder.entries(), 2);
}

TEST(AtomicFile, RefusesPathsThatAreNoFile) {
  const ScratchFolder folder;
  ASSERT_EQ(::mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_REFUSED(AtomicFile{folder.path()}, "it is a folder");
  EXPECT_REFUSED(AtomicFile{folder / "new/"}, "it is a folder");
  EXPECT_REFUSED(AtomicFile{folder / "pipe"}, "not a regular file");
  EXPECT_REFUSED(AtomicFile{""}, "empty path");
  EXPECT_REFUSED(AtomicFile{folder.write("file", "") / "child"}, "cannot write");
}

}  // namespace
}  // namespace wrapq
