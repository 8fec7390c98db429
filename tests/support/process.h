// A child process that a test owns, and what /proc tells of any process.
// Thread-compatible.

#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "proto/shm/unique_fd.h"

namespace muster::test {

class Process {
 public:
  // The child's environment is `environment` ("NAME=VALUE") and then this
  // process's own, less the variables that would steer muster or gRPC.
  explicit Process(std::vector<std::string> arguments,
                   std::vector<std::string> environment = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  // Kills the child if it still runs. Shows its log if the test has failed.
  ~Process();

  pid_t pid() const { return pid_; }
  bool reaped() const { return ending_.has_value(); }

  // The child's standard input and output. There is no line once it has closed
  // its output, or has been silent for kPatience.
  void WriteLine(absl::string_view line);
  std::optional<std::string> ReadLine();
  void CloseInput();

  // Its standard error so far.
  std::string Log() const;
  bool AwaitLog(absl::string_view text) const;

  // As AwaitEnding, after sending `signal` unless that is 0.
  std::string End(int signal = 0);

 private:
  pid_t pid_ = 0;
  proto::UniqueFd socket_;
  proto::UniqueFd log_;
  std::optional<std::string> ending_;
};

// "exit 0" or "signal 9".
std::string DescribeEnding(int wait_status);
// Reaps a child and describes its end. One that outlasts kPatience is killed,
// and is "stuck".
std::string AwaitEnding(pid_t pid);

// Returns once the process has stopped.
void Freeze(pid_t pid);
void Thaw(pid_t pid);
bool IsFrozen(pid_t pid);

// Makes this process the parent of its descendants' orphans, so that it can see
// how they end.
void AdoptOrphans();
std::vector<pid_t> ChildrenOf(pid_t pid);

// A field of /proc/PID/status, such as "VmRSS", in bytes.
int64_t MemoryOf(pid_t pid, absl::string_view field);
int CountDescriptors(pid_t pid);

}  // namespace muster::test
