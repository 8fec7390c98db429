// Writes a command's output so that nobody ever finds half of it.
//
// Everything here is thread-safe. Errors name the path and the cause.

#ifndef MUSTER_CLIENT_OUTPUT_FILE_H_
#define MUSTER_CLIENT_OUTPUT_FILE_H_

#include <cstddef>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"

namespace muster::client {

// Each call yields the next piece of a file, which stays valid until the next
// call. An empty piece ends the file.
using NextPiece = absl::FunctionRef<absl::Span<const std::byte>()>;

// Gives `path` all of the pieces or, if this fails or the process is killed,
// leaves it as it was. A symbolic link is followed, and a file that is replaced
// keeps its permissions. Nothing is synced to disk.
//
// The pieces go to a nameless file in the same folder. A file system that has
// none, such as NFS, gets a hidden .muster-*.tmp, which a kill leaves behind.
// What cannot be replaced (a device, a FIFO, /dev/stdout) is written directly.
absl::Status WriteWholeFile(const std::string& path, NextPiece next_piece);

// Returns the error with which writing `path` would start: its folder is
// missing or read-only, it is a directory, and so on. Changes nothing.
absl::Status CheckWritable(const std::string& path);

}  // namespace muster::client

#endif  // MUSTER_CLIENT_OUTPUT_FILE_H_
