#include "tests/support/process.h"

#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "gtest/gtest.h"
#include "tests/support/waiting.h"

namespace muster::test {
namespace {

std::vector<char*> NullTerminated(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

bool IsInherited(absl::string_view variable) {
  const absl::string_view name = variable.substr(0, variable.find('='));
  return !absl::StartsWith(name, "MUSTER_") && name != "TF_CONFIG" &&
         !absl::EndsWithIgnoreCase(name, "_proxy");
}

// Empty if the process has gone.
std::string StatusField(pid_t pid, absl::string_view field) {
  std::ifstream file(absl::StrCat("/proc/", pid, "/status"));
  for (std::string line; std::getline(file, line);) {
    absl::string_view rest = line;
    if (absl::ConsumePrefix(&rest, field) && absl::ConsumePrefix(&rest, ":")) {
      return std::string(absl::StripAsciiWhitespace(rest));
    }
  }
  return "";
}

}  // namespace

Process::Process(std::vector<std::string> arguments,
                 std::vector<std::string> environment)
    : log_(memfd_create("log", MFD_CLOEXEC)) {
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (IsInherited(*variable)) environment.emplace_back(*variable);
  }
  std::array<int, 2> ends = {};
  Require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0,
          "a socket pair");
  socket_ = proto::UniqueFd(ends[0]);
  const proto::UniqueFd theirs(ends[1]);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, log_.get(), STDERR_FILENO);
  const int error = posix_spawn(&pid_, arguments[0].c_str(), &actions, nullptr,
                                NullTerminated(arguments).data(),
                                NullTerminated(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  Require(error == 0, absl::StrCat(arguments[0], " to start"));
}

Process::~Process() {
  if (!reaped()) {
    EXPECT_EQ(End(SIGKILL), "signal 9");
  }
  if (const std::string log = Log();
      testing::Test::HasFailure() && !log.empty()) {
    std::cerr << "The log of process " << pid_ << ":\n" << log;
  }
}

void Process::WriteLine(absl::string_view line) {
  const std::string text = absl::StrCat(line, "\n");
  EXPECT_EQ(send(socket_.get(), text.data(), text.size(), MSG_NOSIGNAL),
            std::ssize(text));
}

std::optional<std::string> Process::ReadLine() {
  const auto most = static_cast<int>(absl::ToInt64Milliseconds(kPatience));
  pollfd readable = {.fd = socket_.get(), .events = POLLIN};
  std::string line;
  char next = 0;
  while (poll(&readable, 1, most) == 1 && read(socket_.get(), &next, 1) == 1) {
    if (next == '\n') return line;
    line += next;
  }
  return std::nullopt;
}

void Process::CloseInput() { shutdown(socket_.get(), SHUT_WR); }

std::string Process::Log() const {
  std::ifstream file(absl::StrCat("/proc/self/fd/", log_.get()));
  std::string log;
  std::getline(file, log, '\0');
  return log;
}

bool Process::AwaitLog(absl::string_view text) const {
  return Eventually([&] { return absl::StrContains(Log(), text); });
}

std::string Process::End(int signal) {
  if (!reaped()) {
    kill(pid_, signal);
    ending_ = AwaitEnding(pid_);
  }
  return *ending_;
}

std::string DescribeEnding(int wait_status) {
  return WIFEXITED(wait_status)
             ? absl::StrCat("exit ", WEXITSTATUS(wait_status))
             : absl::StrCat("signal ", WTERMSIG(wait_status));
}

std::string AwaitEnding(pid_t pid) {
  int status = 0;
  pid_t ended = 0;
  if (Eventually(
          [&] { return (ended = waitpid(pid, &status, WNOHANG)) != 0; })) {
    return ended == pid ? DescribeEnding(status) : "not a child";
  }
  kill(pid, SIGKILL);
  waitpid(pid, &status, 0);
  return "stuck";
}

void Freeze(pid_t pid) {
  kill(pid, SIGSTOP);
  Require(Eventually([&] { return IsFrozen(pid); }), "the process to stop");
}

void Thaw(pid_t pid) { kill(pid, SIGCONT); }

bool IsFrozen(pid_t pid) {
  // Unlike /proc, this tells when every thread has stopped.
  siginfo_t info = {};
  return waitid(P_PID, pid, &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 &&
         info.si_pid == pid;
}

void AdoptOrphans() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

std::vector<pid_t> ChildrenOf(pid_t pid) {
  std::vector<pid_t> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    pid_t other = 0;
    if (absl::SimpleAtoi(entry.path().filename().string(), &other) &&
        StatusField(other, "PPid") == absl::StrCat(pid)) {
      children.push_back(other);
    }
  }
  return children;
}

int64_t MemoryOf(pid_t pid, absl::string_view field) {
  int64_t kibibytes = 0;
  Require(absl::SimpleAtoi(absl::StripSuffix(StatusField(pid, field), "kB"),
                           &kibibytes),
          absl::StrCat(field, " of process ", pid));
  return kibibytes << 10;
}

int CountDescriptors(pid_t pid) {
  return static_cast<int>(std::distance(
      std::filesystem::directory_iterator(absl::StrCat("/proc/", pid, "/fd")),
      {}));
}

}  // namespace muster::test
