// Owns a child process and its process group. Thread-compatible, and safe to
// start from a program that has threads.
//
// The child starts with no signal blocked or ignored, and with no descriptors
// but the chosen ones. It leads a process group of its own, so a terminal's
// Ctrl-C does not reach it, and a signal from here reaches its children too.

#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/shm/unique_fd.h"

namespace muster::client {

// In place of a descriptor: /dev/null.
inline constexpr int kDevNull = -1;

struct ProcessOptions {
  // A program without a slash is looked up in PATH.
  std::vector<std::string> command;
  // Set on top of this process's environment.
  std::map<std::string, std::string> environment;
  // What the child gets as 0, 1, 2 and so on. A closed one gives /dev/null.
  std::vector<int> descriptors = {kDevNull, STDOUT_FILENO, STDERR_FILENO};
};

class Process {
 public:
  // Returns NOT_FOUND if there is no such program.
  static absl::StatusOr<Process> Start(const ProcessOptions& options);

  Process(Process&& other) noexcept;
  Process& operator=(Process other) noexcept;
  // Kills whatever is left of the group, and waits for the child. In a forked
  // copy of this process it does nothing.
  ~Process();

  pid_t pid() const { return pid_; }

  // The wait status, if the child has ended. Never blocks. The child stays a
  // zombie while this object lasts, so that no other group can take its id.
  std::optional<int> Poll() const;
  // The same, but waits until `deadline` for the child to end.
  std::optional<int> WaitUntil(absl::Time deadline) const;

  // Signals the whole group.
  void Signal(int signal) const;

 private:
  explicit Process(pid_t pid) : pid_(pid) {}

  pid_t pid_;
};

// "exited with status 3", or "was killed by SIGKILL".
std::string DescribeExit(int wait_status);

// The path of the running program, or nothing if /proc does not tell.
std::string ThisProgram();

// Both ends close on exec.
struct Pipe {
  static absl::StatusOr<Pipe> Create();

  proto::UniqueFd reader;
  proto::UniqueFd writer;
};

}  // namespace muster::client
