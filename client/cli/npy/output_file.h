// Writes a command's output so that nobody ever finds half of it.
//
// The functions are thread-safe, and an OutputFile is thread-compatible. Errors
// name the path and the cause.

#pragma once

#include <sys/types.h>

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"

namespace muster::client {

// Each call yields the next piece of a file, which stays valid until the next
// call. An empty piece ends the file.
using NextPiece = absl::FunctionRef<absl::Span<const std::byte>()>;

// Replaces a file in steps, so that several processes can agree between them.
// Each step needs the one before to have succeeded. Until Commit, a failure, a
// kill or destruction leaves the path as it was. A symbolic link is followed,
// and a file that is replaced keeps its permissions.
//
// The pieces go to a nameless file in the same folder. A file system that has
// none, such as NFS, gets a hidden .muster-*.tmp, which a kill leaves behind.
// What cannot be replaced (a device, a FIFO, /dev/stdout) is written directly.
class OutputFile {
 public:
  explicit OutputFile(const std::string& path) : path_(path), target_(path) {}
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  // Does all that can be done unnoticed, which leaves out opening a direct
  // target: that would end the input of a FIFO's reader.
  absl::Status Prepare();
  // Writes all of the pieces, and syncs them to the disk.
  absl::Status Write(NextPiece next_piece);
  // Gives the file a hidden name, which is the last step that takes space.
  absl::Status Close();
  // Renames it.
  absl::Status Commit();

  const std::string& path() const { return path_; }
  // After Prepare: whether Write changes the path itself.
  bool direct() const { return direct_; }
  // The descriptor of this process that the path stands for, or -1.
  int inherited() const { return inherited_; }

 private:
  void FollowLinks();
  absl::Status CreateTemporary();
  bool NameTemporary(
      absl::FunctionRef<bool(const std::filesystem::path&)> claim);
  absl::Status Error(int error, const std::string& cause) const;
  absl::Status LastError() const;

  std::string path_;
  // Where the path's symbolic links lead.
  std::filesystem::path target_;
  // Empty while the file has no name, or none but the target's.
  std::filesystem::path temporary_;
  std::optional<mode_t> replaced_mode_;
  bool direct_ = false;
  int inherited_ = -1;
  int file_ = -1;
};

// Takes all of OutputFile's steps.
absl::Status WriteWholeFile(const std::string& path, NextPiece next_piece);

// Returns the error with which writing `path` would start: its folder is
// missing or read-only, it is a directory, and so on. Changes nothing.
absl::Status CheckWritable(const std::string& path);

}  // namespace muster::client
