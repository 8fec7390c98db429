// Makes sure that a job leaves no process behind, however it ends.
//
// A process cannot clean up after its own SIGKILL, so there are two. The one
// that the user started only waits, and passes on signals. Its child runs the
// job, in a process group of its own. Each adopts orphaned descendants, and
// whichever outlives the other kills them all. On Ctrl-Z the first suspends
// them all with itself.

#pragma once

#include <sys/types.h>

#include <optional>
#include <set>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"

namespace muster::cli {

// Calls `job` in a child process, where SIGCHLD and SIGPIPE are blocked, and
// returns its result. After a signal to stop, ends by that signal instead.
// The process must not have started a thread.
int RunWithReaper(absl::FunctionRef<int()> job);

// For the job: if it was told to stop, the time by which its processes should
// have ended. Soon after that they are killed, wherever the job is stuck.
std::optional<absl::Time> StopDeadline();

// For the job: collects the adopted processes that have ended.
void ReapChildrenExcept(const std::set<pid_t>& owned);

}  // namespace muster::cli
