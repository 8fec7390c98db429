#include "client/cli/run/job.h"

#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "client/cli/base/console.h"
#include "client/cli/run/daemon_query.h"
#include "client/cli/run/output_forwarder.h"
#include "client/cli/run/reaper.h"
#include "client/os/process.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"

namespace muster::cli {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(50);
// After a failure, for the other replicas to report their own errors.
constexpr absl::Duration kTimeToReport = absl::Seconds(1);
// From SIGTERM to SIGKILL.
constexpr absl::Duration kTimeToStop = absl::Seconds(3);
// For the output of what the replicas left running, such as a `tee`.
constexpr absl::Duration kTimeToLinger = absl::Milliseconds(250);
constexpr absl::Duration kQueryPeriod = absl::Milliseconds(500);

// As a shell would report them.
constexpr int kCannotExecute = 126;
constexpr int kNotFound = 127;
int ExitStatusOf(int wait_status) {
  return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status)
                                : 128 + WTERMSIG(wait_status);
}

// Two pipes for each replica, and a port and a connection for each daemon. The
// replicas inherit the limit, so it rises no further than it must.
void AllowDescriptorsFor(const client::Daemons& daemons) {
  constexpr rlim_t kSpare = 64;
  const rlim_t needed =
      2 * (daemons.size() + daemons.spec().workers.size()) + kSpare;
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= needed) return;
  limit.rlim_cur = std::min(needed, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

struct Replica {
  int index = 0;  // Among this host's.
  int rank = 0;
  std::optional<client::Process> process;
  bool running = false;
  int restarts = 0;
  int last_failure = 0;
};

class Job {
 public:
  Job(const RunFlags& flags, const Placement& placement,
      client::Daemons& daemons)
      : flags_(flags), placement_(placement), daemons_(daemons) {}

  int Run();

 private:
  std::map<std::string, std::string> EnvironmentOf(
      const Replica& replica) const;
  absl::Status Spawn(Replica& replica);
  void Start(Replica& replica);

  void CheckChildren(pid_t first_to_end);
  void CheckDaemon(int worker);
  void CheckReplica(Replica& replica);
  void CheckStdout();
  void CheckStranded();

  // Only the first failure counts.
  void RecordFailure(int exit_status);
  void StopBy(absl::Time time) { stop_at_ = std::min(stop_at_, time); }
  // Whether the job is on its way out, so that nothing is started any more.
  bool ending() const {
    return stop_at_ != absl::InfiniteFuture() || StopDeadline().has_value();
  }
  // Sends SIGTERM once it is due.
  void StopIfDue();
  std::vector<int> RanksThat(bool run) const;

  const RunFlags& flags_;
  const Placement& placement_;
  client::Daemons& daemons_;
  // Outlives the replicas, to pass on their last words.
  OutputForwarder forwarder_;
  std::vector<Replica> replicas_;
  std::map<int, int> daemon_restarts_;
  std::set<int> lost_daemons_;

  int exit_status_ = 0;
  absl::Time stop_at_ = absl::InfiniteFuture();
  bool stopping_ = false;
  // When to wait no longer, and kill what is left.
  absl::Time give_up_at_ = absl::InfiniteFuture();
  absl::Time next_query_ = absl::InfinitePast();
  bool seemed_stranded_ = false;
};

int Job::Run() {
  sigset_t child_ended;
  sigemptyset(&child_ended);
  sigaddset(&child_ended, SIGCHLD);
  const proto::UniqueFd signals(
      signalfd(-1, &child_ended, SFD_NONBLOCK | SFD_CLOEXEC));
  if (!signals.valid()) {
    return Fail(absl::ErrnoToStatus(errno, "Cannot watch the replicas"));
  }

  replicas_.reserve(daemons_.size());
  for (int index = 0; index < daemons_.size() && !ending(); ++index) {
    replicas_.push_back(
        {.index = index, .rank = placement_.first_rank + index});
    Start(replicas_.back());
  }
  while (absl::Now() < give_up_at_) {
    if (RanksThat(/*run=*/true).empty()) {
      if (forwarder_.finished()) break;
      if (!stopping_) {
        give_up_at_ = std::min(give_up_at_, absl::Now() + kTimeToLinger);
      }
    }
    forwarder_.Pump(kTick, signals.get());
    // Signals of one kind merge, and the one that stays names the first sender.
    if (signalfd_siginfo info; read(signals.get(), &info, sizeof(info)) > 0) {
      CheckChildren(static_cast<pid_t>(info.ssi_pid));
    }
    CheckStdout();
    CheckStranded();
    StopIfDue();
  }
  if (!lost_daemons_.empty()) RecordFailure(kFailure);
  return exit_status_;
}

std::map<std::string, std::string> Job::EnvironmentOf(
    const Replica& replica) const {
  const ConnectOptions connect = daemons_.OptionsFor(replica.index);
  const int devices =
      daemons_.DevicesOf(daemons_.WorkerOf(replica.index)).size();
  std::map<std::string, std::string> environment = {
      {"MUSTER_ADDRESS", connect.address},
      {"MUSTER_DEVICE", connect.device},
      {"MUSTER_DAEMON_PID",
       absl::StrCat(daemons_.pid(daemons_.WorkerOf(replica.index)))},
      {"MUSTER_RESTART_COUNT", absl::StrCat(replica.restarts)},
      {"RANK", absl::StrCat(replica.rank)},
      {"WORLD_SIZE", absl::StrCat(placement_.world_size)},
      {"LOCAL_RANK", absl::StrCat(daemons_.SlotOf(replica.index))},
      {"LOCAL_WORLD_SIZE", absl::StrCat(devices)},
      {"MASTER_ADDR", daemons_.spec().workers.front().address.host},
      {"MASTER_PORT", placement_.master_port},
  };
  environment.merge(daemons_.credentials().ToVariables());
  const auto by_default = [&environment](const char* name) {
    if (std::getenv(name) == nullptr) environment.emplace(name, "1");
  };
  // A replica sees only pipes, whatever lies beyond them.
  by_default("PYTHONUNBUFFERED");
  if (replica.index == 0 && isatty(STDERR_FILENO) == 1) {
    by_default("MUSTER_PROGRESS");
  }
  return environment;
}

absl::Status Job::Spawn(Replica& replica) {
  const std::string rank = absl::StrCat(replica.rank);
  const std::string prefix = absl::StrCat("[", rank, "] ");
  MUSTER_ASSIGN_OR_RETURN(
      const proto::UniqueFd out,
      forwarder_.Open(STDOUT_FILENO, flags_.prefix ? prefix : ""));
  MUSTER_ASSIGN_OR_RETURN(const proto::UniqueFd err,
                          forwarder_.Open(STDERR_FILENO, prefix));

  std::vector<std::string> command = flags_.command;
  for (std::string& word : command) {
    absl::StrReplaceAll({{"{rank}", rank}}, &word);
  }
  MUSTER_ASSIGN_OR_RETURN(
      replica.process,
      client::Process::Start(
          {.command = std::move(command),
           .environment = EnvironmentOf(replica),
           .descriptors = {client::kDevNull, out.get(), err.get()}}));
  return absl::OkStatus();
}

void Job::Start(Replica& replica) {
  const absl::Status status = Spawn(replica);
  replica.running = status.ok();
  if (status.ok()) return;
  forwarder_.Announce(status.message());
  RecordFailure(absl::IsNotFound(status) ? kNotFound : kCannotExecute);
  StopBy(absl::Now());
}

void Job::CheckChildren(pid_t first_to_end) {
  // Daemons come first, so that a restarted replica finds its own.
  std::set<pid_t> owned;
  for (const int worker : daemons_.started()) {
    CheckDaemon(worker);
    owned.insert(daemons_.pid(worker));
  }
  for (Replica& replica : replicas_) {
    if (replica.running && replica.process->pid() == first_to_end) {
      CheckReplica(replica);
    }
  }
  for (Replica& replica : replicas_) {
    CheckReplica(replica);
    if (replica.process.has_value()) owned.insert(replica.process->pid());
  }
  ReapChildrenExcept(owned);
}

void Job::CheckDaemon(int worker) {
  if (stopping_ || lost_daemons_.contains(worker)) return;
  const std::optional<int> exit = daemons_.Poll(worker);
  if (!exit.has_value()) return;
  std::string news = absl::StrCat("The daemon of ", daemons_.TaskOf(worker),
                                  " ", client::DescribeExit(*exit), ".");
  if (int& restarts = daemon_restarts_[worker];
      restarts < flags_.max_restarts && !ending()) {
    forwarder_.Announce(absl::StrCat(news, " Restarting it (", ++restarts,
                                     " of ", flags_.max_restarts, ")."));
    const absl::Status status = daemons_.Restart(worker);
    if (status.ok()) return;
    news = std::string(status.message());
  }
  forwarder_.Announce(news);
  lost_daemons_.insert(worker);
  if (!flags_.keep_going) StopBy(absl::Now() + kTimeToReport);
}

void Job::CheckReplica(Replica& replica) {
  if (!replica.running) return;
  const std::optional<int> exit = replica.process->Poll();
  if (!exit.has_value()) return;
  replica.running = false;
  if (*exit == 0 || stopping_) return;

  replica.last_failure = ExitStatusOf(*exit);
  const std::string news = absl::StrCat("Rank ", replica.rank, " ",
                                        client::DescribeExit(*exit), ".");
  if (replica.restarts < flags_.max_restarts && !ending()) {
    // What is left of it may still hold the device.
    replica.process.reset();
    forwarder_.Announce(absl::StrCat(news, " Restarting it (",
                                     ++replica.restarts, " of ",
                                     flags_.max_restarts, ")."));
    return Start(replica);
  }
  forwarder_.Announce(news);
  RecordFailure(replica.last_failure);
  if (!flags_.keep_going) StopBy(absl::Now() + kTimeToReport);
}

void Job::CheckStdout() {
  const int error = forwarder_.stdout_error();
  if (error == 0 || ending()) return;
  // A reader that has had enough is no news.
  if (error != EPIPE) {
    forwarder_.Announce(
        absl::StrCat("Cannot write to stdout: ", std::strerror(error)));
  }
  RecordFailure(error == EPIPE ? 128 + SIGPIPE : kFailure);
  StopBy(absl::Now());
}

// Without a member to let them in, replicas wait for every configured one. So
// once one has ended for good, they would wait until their timeout.
void Job::CheckStranded() {
  if (ending() || absl::Now() < next_query_) return;
  const std::vector<int> ended = RanksThat(/*run=*/false);
  const bool first_look = next_query_ == absl::InfinitePast();
  if (ended.empty() || ended.size() == replicas_.size()) return;
  next_query_ = absl::Now() + kQueryPeriod;
  // Most often the others are about to end too.
  if (first_look) return;

  // Workers answer at different moments, so one query is not proof.
  const std::vector<int> waiting = StrandedRanks(daemons_);
  if (!std::exchange(seemed_stranded_, !waiting.empty()) || waiting.empty()) {
    return;
  }
  // Whether the others have gone on without them, and have not merely got past
  // their last call before these failed.
  const int finishers = exit_status_ == 0 ? SizeOfLastEpoch(daemons_) : 0;
  const bool went_on =
      finishers > 0 && finishers + std::ssize(waiting) <= placement_.world_size;
  // One may have left the group, and be saving its results.
  if (went_on && !std::ranges::includes(waiting, RanksThat(/*run=*/true)))
    return;
  StopBy(absl::Now());
  if (went_on) {
    return forwarder_.Announce(absl::StrCat("The job has ended well without ",
                                            collectives::FormatRanks(waiting),
                                            "."));
  }
  forwarder_.Announce(absl::StrCat(
      "No group can form for ", collectives::FormatRanks(waiting),
      " to join, since ", collectives::FormatRanks(ended), " ended."));
  for (const Replica& replica : replicas_) {
    if (replica.running) RecordFailure(replica.last_failure);
  }
  RecordFailure(kFailure);
}

void Job::RecordFailure(int exit_status) {
  if (exit_status_ == 0) exit_status_ = exit_status;
}

void Job::StopIfDue() {
  const std::optional<absl::Time> deadline = StopDeadline();
  if (deadline.has_value()) give_up_at_ = std::min(give_up_at_, *deadline);
  if (stopping_ || (!deadline.has_value() && absl::Now() < stop_at_)) return;
  stopping_ = true;
  for (const Replica& replica : replicas_) {
    if (!replica.process.has_value()) continue;
    replica.process->Signal(SIGTERM);
    replica.process->Signal(SIGCONT);
  }
  if (deadline.has_value()) return;
  give_up_at_ = std::min(give_up_at_, absl::Now() + kTimeToStop);
  if (const std::vector<int> running = RanksThat(/*run=*/true);
      !running.empty() && forwarder_.stdout_error() != EPIPE) {
    forwarder_.Announce(
        absl::StrCat("Stopping ", collectives::FormatRanks(running), "."));
  }
}

std::vector<int> Job::RanksThat(bool run) const {
  std::vector<int> ranks;
  for (const Replica& replica : replicas_) {
    if (replica.running == run) ranks.push_back(replica.rank);
  }
  return ranks;
}

}  // namespace

int RunReplicas(const RunFlags& flags, const Placement& placement,
                client::Daemons& daemons) {
  AllowDescriptorsFor(daemons);
  return Job(flags, placement, daemons).Run();
}

}  // namespace muster::cli
