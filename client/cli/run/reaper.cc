#include "client/cli/run/reaper.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <thread>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cli/base/console.h"
#include "client/cli/run/stopped_tree.h"
#include "client/os/process.h"
#include "cluster/host/process_state.h"

namespace muster::cli {
namespace {

// A person waits after Ctrl-C. After SIGTERM, replicas may have state to save.
constexpr absl::Duration kGraceAfterInterrupt = absl::Milliseconds(500);
constexpr absl::Duration kGraceOtherwise = absl::Seconds(5);
constexpr absl::Duration kTimeToTidyUp = absl::Milliseconds(250);

// Written by the thread in AwaitStop, the deadline first.
std::atomic<int64_t> stop_deadline_nanos = 0;
std::atomic<int> stop_signal = 0;

bool IsIgnored(int signal) {
  struct sigaction action = {};
  sigaction(signal, nullptr, &action);
  return action.sa_handler == SIG_IGN;
}

// `how` is SIG_BLOCK or SIG_UNBLOCK.
void MaskSignal(int how, int signal) {
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal);
  pthread_sigmask(how, &only, nullptr);
}

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  // Under nohup, a hang-up is no reason to stop.
  if (!IsIgnored(SIGHUP)) sigaddset(&signals, SIGHUP);
  return signals;
}

// A shell breaks out of a loop only if its command died of the Ctrl-C.
[[noreturn]] void DieBy(int signal) {
  std::signal(signal, SIG_DFL);
  MaskSignal(SIG_UNBLOCK, signal);
  raise(signal);
  _exit(128 + signal);  // A container's first process is immune.
}

std::set<pid_t> ChildrenExcept(const std::set<pid_t>& spared) {
  std::set<pid_t> children;
  for (const pid_t pid : cluster::NumbersIn("/proc")) {
    siginfo_t info;
    // Only for a child does waitid succeed.
    if (!spared.contains(pid) &&
        waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0) {
      children.insert(pid);
    }
  }
  return children;
}

// Each round adopts the next generation.
void KillDescendantsExcept(std::set<pid_t> spared) {
  for (std::set<pid_t> children;
       !(children = ChildrenExcept(spared)).empty();) {
    for (const pid_t pid : children) {
      if (kill(pid, SIGKILL) != 0) spared.insert(pid);  // Another user's.
    }
    for (const pid_t pid : children) {
      if (!spared.contains(pid)) waitpid(pid, nullptr, 0);
    }
  }
}

// Has a thread of its own, since the job's may be stuck writing to a full pipe.
[[noreturn]] void AwaitStop(sigset_t signals) {
  // The parent may be killed while it has this process suspended. Each thread
  // has such a signal of its own.
  prctl(PR_SET_PDEATHSIG, SIGCONT);
  absl::Time deadline = absl::InfiniteFuture();
  while (absl::Now() < deadline + kTimeToTidyUp) {
    const timespec timeout = absl::ToTimespec(
        std::min(deadline + kTimeToTidyUp - absl::Now(), absl::Hours(1)));
    const int signal = sigtimedwait(&signals, nullptr, &timeout);
    if (signal < 0) continue;
    deadline = std::min(deadline,
                        absl::Now() + (signal == SIGINT ? kGraceAfterInterrupt
                                                        : kGraceOtherwise));
    stop_deadline_nanos = absl::ToUnixNanos(deadline);
    stop_signal = signal;
  }
  KillDescendantsExcept({});
  DieBy(stop_signal);
}

[[noreturn]] void RunJob(absl::FunctionRef<int()> job, pid_t parent) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  prctl(PR_SET_PDEATHSIG, SIGINT);
  if (getppid() != parent) _exit(kFailure);
  // Out of reach of a SIGKILL for the parent's group. The terminal then counts
  // this as a background job, which SIGTTOU could stop for writing.
  setpgid(0, 0);
  MaskSignal(SIG_BLOCK, SIGTTOU);
  MaskSignal(SIG_BLOCK, SIGPIPE);
  std::thread(AwaitStop, StopSignals()).detach();

  const int exit_status = job();
  KillDescendantsExcept({});
  if (stop_signal != 0) DieBy(stop_signal);
  _exit(exit_status);
}

// After Ctrl-Z, which reaches only this process. Returns once it may go on.
void SuspendWith(pid_t child) {
  // It stays pending for now, so that a SIGCONT meanwhile cancels it.
  raise(SIGTSTP);
  const StoppedTree job(child);
  MaskSignal(SIG_UNBLOCK, SIGTSTP);
  MaskSignal(SIG_BLOCK, SIGTSTP);
}

}  // namespace

int RunWithReaper(absl::FunctionRef<int()> job) {
  std::signal(SIGCHLD, SIG_DFL);
  sigset_t signals = StopSignals();
  sigaddset(&signals, SIGCHLD);
  if (!IsIgnored(SIGTSTP)) sigaddset(&signals, SIGTSTP);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  // A shell that execs this program leaves it children that are not the job's.
  const std::set<pid_t> inherited = ChildrenExcept({});

  const pid_t self = getpid();
  const pid_t child = fork();
  if (child < 0) return Fail(absl::ErrnoToStatus(errno, "Cannot fork"));
  if (child == 0) RunJob(job, self);

  int wait_status = 0;
  while (waitpid(child, &wait_status, WNOHANG) == 0) {
    const int signal = sigwaitinfo(&signals, nullptr);
    if (signal == SIGTSTP) {
      SuspendWith(child);
    } else if (signal > 0 && signal != SIGCHLD) {
      kill(child, signal);
    }
  }
  if (WIFEXITED(wait_status)) return WEXITSTATUS(wait_status);

  KillDescendantsExcept(inherited);
  const int signal = WTERMSIG(wait_status);
  if (sigismember(&signals, signal) == 1) DieBy(signal);
  Say(absl::StrCat("The launcher ", client::DescribeExit(wait_status), "."));
  return 128 + signal;
}

std::optional<absl::Time> StopDeadline() {
  if (stop_signal == 0) return std::nullopt;
  return absl::FromUnixNanos(stop_deadline_nanos);
}

void ReapChildrenExcept(const std::set<pid_t>& owned) {
  for (const pid_t pid : ChildrenExcept(owned)) waitpid(pid, nullptr, WNOHANG);
}

}  // namespace muster::cli
