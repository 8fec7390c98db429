#include "client/os/process.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace muster::client {
namespace {

// sigabbrev_np needs glibc 2.32.
constexpr std::pair<int, const char*> kSignalNames[] = {
    {SIGHUP, "HUP"},   {SIGINT, "INT"},   {SIGQUIT, "QUIT"}, {SIGILL, "ILL"},
    {SIGTRAP, "TRAP"}, {SIGABRT, "ABRT"}, {SIGBUS, "BUS"},   {SIGFPE, "FPE"},
    {SIGKILL, "KILL"}, {SIGUSR1, "USR1"}, {SIGSEGV, "SEGV"}, {SIGUSR2, "USR2"},
    {SIGPIPE, "PIPE"}, {SIGALRM, "ALRM"}, {SIGTERM, "TERM"}, {SIGXCPU, "XCPU"},
    {SIGXFSZ, "XFSZ"}, {SIGSYS, "SYS"}};

// With an older glibc, it misses one that another thread opens meanwhile.
void CloseFrom(int first, posix_spawn_file_actions_t& actions) {
  using Close = int (*)(posix_spawn_file_actions_t*, int);
  static const auto since_2_34 = reinterpret_cast<Close>(
      dlsym(RTLD_DEFAULT, "posix_spawn_file_actions_addclosefrom_np"));
  if (since_2_34 != nullptr && since_2_34(&actions, first) == 0) return;
  std::error_code ignored;
  for (const auto& entry :
       std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const std::string name = entry.path().filename();
    if (int number = 0; absl::SimpleAtoi(name, &number) && number >= first)
      posix_spawn_file_actions_addclose(&actions, number);
  }
}

std::vector<std::string> EnvironmentWith(
    const std::map<std::string, std::string>& overrides) {
  std::vector<std::string> entries;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (!overrides.contains(std::string(*entry, std::strcspn(*entry, "=")))) {
      entries.emplace_back(*entry);
    }
  }
  for (const auto& [name, value] : overrides) {
    entries.push_back(absl::StrCat(name, "=", value));
  }
  return entries;
}

std::vector<char*> NullTerminated(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& string : strings) {
    pointers.push_back(const_cast<char*>(string.c_str()));
  }
  pointers.push_back(nullptr);
  return pointers;
}

// False if `pid` is no child of this process: it was reaped elsewhere, or this
// process is a fork. `info.si_pid` is 0 while the child runs.
bool Inspect(pid_t pid, siginfo_t& info) {
  info = {};
  return pid > 0 && waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

}  // namespace

absl::StatusOr<Process> Process::Start(const ProcessOptions& options) {
  if (options.command.empty()) {
    return absl::InvalidArgumentError("There is no command to run.");
  }
  const std::string failure = absl::StrCat("Cannot run ", options.command[0]);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  const absl::Cleanup destroy = [&] {
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
  };

  // Each source is first copied above all targets, where none overwrites it.
  const int count = static_cast<int>(options.descriptors.size());
  std::vector<proto::UniqueFd> copies;
  for (int target = 0; target < count; ++target) {
    proto::UniqueFd copy(
        fcntl(options.descriptors[target], F_DUPFD_CLOEXEC, count));
    if (copy.valid()) {
      posix_spawn_file_actions_adddup2(&actions, copy.get(), target);
      copies.push_back(std::move(copy));
    } else if (errno == EBADF) {
      posix_spawn_file_actions_addopen(&actions, target, "/dev/null", O_RDWR,
                                       0);
    } else {
      return absl::ErrnoToStatus(errno, failure);
    }
  }
  CloseFrom(count, actions);

  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setpgroup(&attributes, 0);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK |
                                            POSIX_SPAWN_SETSIGDEF |
                                            POSIX_SPAWN_SETPGROUP);

  const std::vector<std::string> environment =
      EnvironmentWith(options.environment);
  pid_t pid = 0;
  if (const int error =
          posix_spawnp(&pid, options.command[0].c_str(), &actions, &attributes,
                       NullTerminated(options.command).data(),
                       NullTerminated(environment).data());
      error != 0) {
    return absl::ErrnoToStatus(error, failure);
  }
  return Process(pid);
}

Process::Process(Process&& other) noexcept
    : pid_(std::exchange(other.pid_, 0)) {}

Process& Process::operator=(Process other) noexcept {
  std::swap(pid_, other.pid_);
  return *this;
}

Process::~Process() {
  if (pid_ == 0) return;
  Signal(SIGKILL);
  while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

std::optional<int> Process::Poll() const {
  siginfo_t info;
  // A program that ignores SIGCHLD never learns how its children ended.
  if (!Inspect(pid_, info)) return 0;
  if (info.si_pid == 0) return std::nullopt;
  return info.si_code == CLD_EXITED ? W_EXITCODE(info.si_status, 0)
                                    : W_EXITCODE(0, info.si_status);
}

std::optional<int> Process::WaitUntil(absl::Time deadline) const {
  absl::Duration pause = absl::Microseconds(200);
  while (!Poll().has_value() && absl::Now() < deadline) {
    absl::SleepFor(pause);
    pause = std::min(pause * 2, absl::Milliseconds(10));
  }
  return Poll();
}

void Process::Signal(int signal) const {
  siginfo_t info;
  if (!Inspect(pid_, info)) return;
  // The child may have moved to another group.
  if (getpgid(pid_) != pid_) kill(pid_, signal);
  kill(-pid_, signal);
}

std::string DescribeExit(int wait_status) {
  if (WIFEXITED(wait_status)) {
    return absl::StrCat("exited with status ", WEXITSTATUS(wait_status));
  }
  const int signal = WTERMSIG(wait_status);
  for (const auto& [number, name] : kSignalNames) {
    if (number == signal) return absl::StrCat("was killed by SIG", name);
  }
  return absl::StrCat("was killed by signal ", signal);
}

std::string ThisProgram() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored).string();
}

absl::StatusOr<Pipe> Pipe::Create() {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) {
    return absl::ErrnoToStatus(errno, "Cannot create a pipe");
  }
  return Pipe{proto::UniqueFd(ends[0]), proto::UniqueFd(ends[1])};
}

}  // namespace muster::client
