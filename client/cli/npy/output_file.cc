#include "client/cli/npy/output_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace muster::client {
namespace {

namespace fs = std::filesystem;

// The umask narrows this.
constexpr mode_t kNewFileMode = 0666;

fs::path FolderOf(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

// A link in /proc, where /dev/stdout leads, stands for an open file. Whoever
// holds that file would never see another that took its name.
bool IsInProc(const fs::path& path) {
  struct statfs info = {};
  return statfs(FolderOf(path).c_str(), &info) == 0 &&
         info.f_type == PROC_SUPER_MAGIC;
}

// The descriptor of this process that such a link stands for, or -1.
int OwnDescriptorAt(const fs::path& link) {
  std::error_code ignored;
  int number = 0;
  return fs::equivalent(FolderOf(link), "/proc/self/fd", ignored) &&
                 absl::SimpleAtoi(link.filename().string(), &number)
             ? number
             : -1;
}

std::string DescribeErrno(int error) {
  return std::generic_category().message(error);
}

// Not every file system can sync, and a file on such a one has not failed.
bool SyncToDisk(int file) { return fsync(file) == 0 || errno == EINVAL; }

}  // namespace

OutputFile::~OutputFile() {
  if (file_ >= 0) close(file_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

absl::Status OutputFile::Prepare() {
  if (path_.empty()) {
    return absl::InvalidArgumentError("The output's path is empty.");
  }
  struct stat info = {};
  if (stat(path_.c_str(), &info) == 0) {
    if (S_ISDIR(info.st_mode)) return Error(EISDIR, "it is a directory");
    // A rename would get around the file's own permissions.
    if (access(path_.c_str(), W_OK) != 0) return LastError();
    direct_ = !S_ISREG(info.st_mode);
    replaced_mode_ = info.st_mode & ACCESSPERMS;
  } else if (errno != ENOENT) {
    return LastError();
  }
  FollowLinks();
  return direct_ ? absl::OkStatus() : CreateTemporary();
}

absl::Status OutputFile::Write(NextPiece next_piece) {
  if (direct_) {
    // To open a file anew would erase what a shell's `>>` is to keep.
    std::error_code ignored;
    file_ =
        inherited_ >= 0 && fs::is_regular_file(path_, ignored)
            ? fcntl(inherited_, F_DUPFD_CLOEXEC, 0)
            : open(path_.c_str(), O_WRONLY | O_TRUNC | O_CLOEXEC | O_NOCTTY);
    if (file_ < 0) return LastError();
  }
  for (auto piece = next_piece(); !piece.empty(); piece = next_piece()) {
    while (!piece.empty()) {
      const ssize_t count = write(file_, piece.data(), piece.size());
      if (count < 0 && errno != EINTR) return LastError();
      if (count > 0) piece.remove_prefix(static_cast<size_t>(count));
    }
  }
  return direct_ || SyncToDisk(file_) ? absl::OkStatus() : LastError();
}

absl::Status OutputFile::Close() {
  // A link cannot replace a file, so it takes a name to rename from.
  const auto link_as = [this](const fs::path& name) {
    return linkat(AT_FDCWD, absl::StrCat("/proc/self/fd/", file_).c_str(),
                  AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
  };
  if (!direct_ && temporary_.empty() && !NameTemporary(link_as)) {
    return LastError();
  }
  // A network file system may report a failed write only now.
  return close(std::exchange(file_, -1)) == 0 ? absl::OkStatus() : LastError();
}

absl::Status OutputFile::Commit() {
  if (direct_) return absl::OkStatus();
  if (std::rename(temporary_.c_str(), target_.c_str()) != 0) return LastError();
  temporary_.clear();
  // The path has changed whatever comes of this, so a failure is no error.
  file_ = open(FolderOf(target_).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (file_ >= 0) SyncToDisk(file_);
  return absl::OkStatus();
}

// Unlike realpath, this reaches a target that does not exist yet.
void OutputFile::FollowLinks() {
  // The kernel's own bound, which stat has just checked.
  constexpr int kMaxLinks = 40;
  for (int links = 0; links < kMaxLinks; ++links) {
    std::error_code not_a_link;
    const fs::path next = fs::read_symlink(target_, not_a_link);
    if (not_a_link) return;
    if (IsInProc(target_)) {
      direct_ = true;
      inherited_ = OwnDescriptorAt(target_);
      return;
    }
    target_ = target_.parent_path() / next;
  }
}

absl::Status OutputFile::CreateTemporary() {
  const fs::path folder = FolderOf(target_);
  const mode_t mode = replaced_mode_.value_or(kNewFileMode);
  // Only through /proc can a nameless file be linked later.
  if (access("/proc/self/fd", F_OK) == 0) {
    file_ = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
  }
  const auto create = [&](const fs::path& name) {
    file_ = open(name.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
    return file_ >= 0;
  };
  if (file_ < 0 && !NameTemporary(create)) {
    const int error = errno;
    return Error(
        error, absl::StrCat("no file can be created in the folder ",
                            folder.string(), " (", DescribeErrno(error), ")"));
  }
  // Undoes the umask, where the file system has permissions at all.
  if (replaced_mode_) fchmod(file_, mode);
  return absl::OkStatus();
}

// Tries names until `claim` takes one. Containers that share a folder may share
// a process id too.
bool OutputFile::NameTemporary(absl::FunctionRef<bool(const fs::path&)> claim) {
  for (int attempt = 0;; ++attempt) {
    fs::path name = FolderOf(target_) /
                    absl::StrCat(".muster-", getpid(), "-", attempt, ".tmp");
    if (claim(name)) {
      temporary_ = std::move(name);
      return true;
    }
    if (errno != EEXIST) return false;
  }
}

absl::Status OutputFile::Error(int error, const std::string& cause) const {
  return {absl::ErrnoToStatusCode(error),
          absl::StrCat("Cannot write ", path_, ": ", cause, ".")};
}

absl::Status OutputFile::LastError() const {
  const int error = errno;
  return Error(error, DescribeErrno(error));
}

absl::Status WriteWholeFile(const std::string& path, NextPiece next_piece) {
  OutputFile file(path);
  absl::Status status = file.Prepare();
  if (status.ok()) status = file.Write(next_piece);
  if (status.ok()) status = file.Close();
  if (status.ok()) status = file.Commit();
  return status;
}

absl::Status CheckWritable(const std::string& path) {
  return OutputFile(path).Prepare();
}

}  // namespace muster::client
