// Passes on the replicas' output as whole lines, each after its prefix. One
// thread uses it, and waits for as long as the reader does.
//
// A line too long to hold goes out in pieces, and is broken only if another
// comes between them. On a terminal, a line that redraws itself after a
// carriage return, as a progress bar does, is shown while it is unfinished.

#pragma once

#include <list>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "proto/shm/unique_fd.h"

namespace muster::cli {

class OutputForwarder {
 public:
  OutputForwarder();
  OutputForwarder(const OutputForwarder&) = delete;
  OutputForwarder& operator=(const OutputForwarder&) = delete;
  // Passes on what has been written so far, unfinished lines included.
  ~OutputForwarder();

  // The writing end of a new pipe that leads to `target`: stdout or stderr.
  absl::StatusOr<proto::UniqueFd> Open(int target, std::string prefix);

  // Waits at most `timeout` for output or for `wake_fd`, and passes output on.
  void Pump(absl::Duration timeout, int wake_fd);

  // Says the launcher's own message, after all that has been written so far.
  void Announce(absl::string_view message);

  // Whether every pipe's writers have closed it.
  bool finished() const { return sources_.empty(); }
  // The errno with which writing to stdout failed, or 0.
  int stdout_error() const { return stdout_error_; }

 private:
  struct Source {
    proto::UniqueFd pipe;
    int target = 0;
    bool terminal = false;
    std::string prefix;
    std::string unfinished;
  };

  // Where a file's last line stands.
  struct Cursor {
    // Whose unfinished line it is, if anyone's.
    const Source* owner = nullptr;
    // Whether that line will be drawn again, so that it may be erased.
    bool erasable = false;
  };

  // Takes what is in the pipe now, and closes it at its end.
  void Read(Source& source);
  void Forward(Source& source);
  void Close(Source& source);
  // What must come before more text from `source`, or from the launcher if
  // null.
  std::string TakeCursor(int target, const Source* source);
  Cursor& CursorOf(int target);
  void Write(int target, absl::string_view bytes);

  std::list<Source> sources_;
  // If stdout and stderr are one file, they share the first cursor.
  bool same_file_ = false;
  Cursor cursors_[2];
  int stdout_error_ = 0;
};

}  // namespace muster::cli
