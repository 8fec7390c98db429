// How the commands reach the shell that started them.

#pragma once

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "client/cli/base/commands.h"

namespace muster::cli {

// Writes all of `bytes`, however long that takes. Returns 0 or an errno.
int WriteAll(int fd, absl::string_view bytes);

// Writes to stdout.
absl::Status Print(absl::string_view text);

// Writes "muster: message" to stderr.
void Say(absl::string_view message);

// Says the error, and returns `exit_status`.
int Fail(const absl::Status& error, int exit_status = kFailure);

// `error`, with the name of the flag that caused it.
absl::Status BadFlag(absl::string_view flag, const absl::Status& error);

}  // namespace muster::cli
