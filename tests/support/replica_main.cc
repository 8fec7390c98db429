// The program behind test::Replica: test_replica ADDRESS DEVICE.
//
// It reads lines of "COMMAND N MILLISECONDS", the last being a timeout or 0:
//
//   connect   through shared memory if N is 1; answers the rank
//   sum       makes a Sum of N elements
//   stall     the same, and freezes this process in the middle of the transfer
//   last      the same, and exits straight after it, without closing the group
//   commit    votes N; answers the verdict
//   reform    with a min_size of N unless that is 0; answers the rank
//   fork      answers the pid of a child that tries the group and then exits
//   linger    the same, but the child exits only when standard input closes
//   reap      answers the wait status of the child whose pid is N
//   host      starts a LocalCluster of N workers, and waits there for peers
//
// An answer is a line of escaped fields between tabs: the status code, then the
// number or the message, then the name and value of each payload.

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"
#include "muster/group.h"
#include "muster/local_cluster.h"
#include "tests/support/sum.h"
#include "tests/support/waiting.h"

namespace muster::test {
namespace {

using Answer = absl::StatusOr<int64_t>;

Answer Unless(const absl::Status& status, int64_t number) {
  return status.ok() ? Answer(number) : Answer(status);
}

void Print(const Answer& answer) {
  const absl::Status& status = answer.status();
  std::cout << static_cast<int>(status.code()) << '\t'
            << (answer.ok() ? std::to_string(*answer)
                            : absl::CEscape(status.message()));
  status.ForEachPayload([](absl::string_view name, const absl::Cord& value) {
    std::cout << '\t' << name << '\t' << absl::CEscape(std::string(value));
  });
  std::cout << std::endl;
}

[[noreturn]] void RunChild(std::optional<Group>& group, bool linger) {
  const bool refused = absl::IsFailedPrecondition(group->Barrier()) &&
                       absl::IsFailedPrecondition(Sum(*group, kSmall).Wait());
  pollfd closed = {.fd = STDIN_FILENO, .events = POLLRDHUP};
  if (linger) poll(&closed, 1, -1);
  group.reset();
  // The leak checker would report all that the parent's other threads held.
  if (kSanitized) _exit(refused ? 0 : 1);
  std::exit(refused ? 0 : 1);
}

class Script {
 public:
  explicit Script(ConnectOptions options) : options_(std::move(options)) {}

  Answer Run(const std::string& command, int64_t number,
             std::optional<absl::Duration> timeout) {
    if (command == "connect") return Connect(number == 1, timeout);
    if (command == "host") return Host(static_cast<int>(number));
    if (!group_) return absl::UnknownError("The replica has no group.");
    if (command == "sum" || command == "stall" || command == "last") {
      const Sum sum(*group_, number, {.timeout = timeout});
      if (command == "stall") FreezeDuring(sum.future());
      if (command == "last") _exit(sum.future().Wait().ok() ? 0 : 1);
      return Unless(sum.Wait(), 0);
    }
    if (command == "commit") {
      return group_->Commit(number == 1, {.timeout = timeout});
    }
    if (command == "reform") {
      ReformOptions options = {.timeout = timeout};
      if (number > 0) options.min_size = number;
      const absl::Status status = group_->Reform(options).status();
      return Unless(status, group_->rank());
    }
    if (command == "fork" || command == "linger") {
      const pid_t child = fork();
      if (child == 0) RunChild(group_, command == "linger");
      return child;
    }
    if (command == "reap") {
      int status = -1;
      waitpid(static_cast<pid_t>(number), &status, 0);
      return status;
    }
    return absl::UnknownError("Unknown command: " + command);
  }

 private:
  Answer Connect(bool shared_memory, std::optional<absl::Duration> timeout) {
    options_.shared_memory = shared_memory;
    options_.timeout = timeout;
    group_.reset();
    absl::StatusOr<Group> group = Group::Connect(options_);
    if (!group.ok()) return group.status();
    return group_.emplace(*std::move(group)).rank();
  }

  static Answer Host(int workers) {
    const LocalCluster cluster =
        LocalCluster::Start({.devices = std::vector<int>(workers, 1)}).value();
    Print(cluster.size());
    return Unless(Group::Connect(cluster.OptionsFor(0)).status(), 0);
  }

  static void FreezeDuring(const AnyFuture& future) {
    while (future.progress() == 0) {
      if (future.WaitFor(absl::Microseconds(100))) return;
    }
    raise(SIGSTOP);
  }

  ConnectOptions options_;
  std::optional<Group> group_;
};

}  // namespace
}  // namespace muster::test

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  // Even a frozen replica must not outlive its test.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // A shell starts its background jobs with this signal ignored.
  std::signal(SIGINT, SIG_DFL);

  muster::test::Script script({.address = argv[1], .device = argv[2]});
  std::string command;
  int64_t number = 0;
  int64_t milliseconds = 0;
  while (std::cin >> command >> number >> milliseconds) {
    std::optional<absl::Duration> timeout;
    if (milliseconds > 0) timeout = absl::Milliseconds(milliseconds);
    muster::test::Print(script.Run(command, number, timeout));
  }
}
