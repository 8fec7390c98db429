// A simulated client, with its session. It runs a training loop: a few calls,
// then a commit, and a reform unless that was true. It votes against a step to
// let joiners in, and leaves when the job is done or it has tried enough. In a
// fragile job it only makes the calls, and quits at its first error.
//
// A run owns it, and keeps it after its death.

#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "server/worker/membership.h"
#include "tests/sim/audit.h"
#include "tests/sim/daemon.h"
#include "tests/sim/scenario.h"
#include "tests/sim/script.h"
#include "tests/sim/timeline.h"

namespace muster::sim {

class Replica final : private server::Listener {
 public:
  // `on_left` runs in the daemon, when the replica has left by Leave.
  Replica(const Scenario& scenario, Timeline& timeline, Audit& audit,
          Daemon& daemon, int device, Action on_left);

  void Crash();
  void Abort();
  void Leave();

  int pid() const { return pid_; }
  Process& process() { return process_; }
  bool left() const { return left_; }
  // Whether it, or its session in the daemon, has more to do.
  bool busy() const {
    return daemon_.process().alive && (process_.alive || !requests_.empty());
  }

 private:
  class CallBuffers;
  class Watcher;

  // These three run in the daemon.
  void OnJoined(const absl::StatusOr<server::JoinResult>& result) override;
  void OnWaiting(absl::string_view /*message*/) override {}
  bool AskForStack() override;

  server::Job& job() { return daemon_.node().JobOf(device_); }
  // Has the daemon do something, after all that it was asked before.
  void Request(Action action);
  void Watch();
  void ReformOnceAllHaveHeard(absl::Time patience_ends);
  void Reform();
  void BeginStep();
  void Proceed();
  void EndStep();
  // The world's ranks of one of the script's subgroups, or none for the world.
  std::vector<int> MembersOf(std::optional<int> subgroup) const;
  // -1 if it is no member.
  int RankIn(std::optional<int> subgroup) const;
  void Open(int subgroup, bool first_attempt);
  void Submit(const Operation& operation);
  void OnCallEnded(const Operation& operation, bool ok);
  void Quit();
  void Detach(absl::string_view how);

  // Runs in the replica, and then tells the daemon that it has.
  void Owe(Action answer);

  const Scenario& scenario_;
  Timeline& timeline_;
  Audit& audit_;
  Daemon& daemon_;
  const int device_;
  const int pid_;
  const Action on_left_;
  Process process_;

  std::list<Action> requests_;
  bool detached_ = false;
  bool left_ = false;
  // Inputs that it has yet to supply, and outputs that it has yet to take.
  int owed_ = 0;
  absl::Time last_answer_;

  absl::Time asked_;
  std::optional<server::JoinResult> place_;
  std::shared_ptr<Watcher> watcher_;
  int64_t committed_ = 0;
  int setbacks_ = 0;
  int welcomes_ = 0;
  std::vector<int> to_evict_;

  Script script_;  // What is left of the step.
  int next_subgroup_ = 0;
  // Of the subgroups that the daemon has opened for it in this step.
  std::map<int, uint64_t> keys_;
  int in_flight_ = 0;
  int sends_in_flight_ = 0;
  bool doomed_ = false;  // As in Receipt, for its next call in the world.
  bool quitting_ = false;
  bool told_of_loss_ = false;
  bool step_ok_ = true;
};

}  // namespace muster::sim
