#include "client/cli/base/console.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "collectives/base/text.h"

namespace muster::cli {

int WriteAll(int fd, absl::string_view bytes) {
  while (!bytes.empty()) {
    if (const ssize_t count = write(fd, bytes.data(), bytes.size());
        count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno == EAGAIN) {
      pollfd writable = {.fd = fd, .events = POLLOUT};
      poll(&writable, 1, /*timeout=*/-1);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

absl::Status Print(absl::string_view text) {
  const int error = WriteAll(STDOUT_FILENO, text);
  return error == 0 ? absl::OkStatus()
                    : absl::ErrnoToStatus(error, "Cannot write to stdout");
}

void Say(absl::string_view message) {
  WriteAll(
      STDERR_FILENO,
      absl::StrCat("muster: ", collectives::PrintableLines(message), "\n"));
}

int Fail(const absl::Status& error, int exit_status) {
  Say(error.message());
  return exit_status;
}

absl::Status BadFlag(absl::string_view flag, const absl::Status& error) {
  return {error.code(), absl::StrCat(flag, ": ", error.message())};
}

}  // namespace muster::cli
