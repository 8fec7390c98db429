// Holds one job of a run to the contract in docs/failures.md. It knows which
// faults were injected and what each replica was told, and nothing of the
// workers' state. A run owns it. Replicas are known by the pid with which they
// attach.

#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cluster/resolver/view.h"
#include "server/worker/membership.h"
#include "tests/sim/delegates.h"
#include "tests/sim/scenario.h"
#include "tests/sim/script.h"
#include "tests/sim/timeline.h"

namespace muster::sim {

// One replica's part in one call.
struct Receipt {
  int pid = 0;
  int rank = 0;
  uint64_t group_key = 0;
  int64_t step = 0;
  bool point_to_point = false;
  // Set by the audit, when the call reaches the daemon.
  absl::Time submitted;
  // The world's ranks of the subgroup in which an error's ranks count, or none.
  std::vector<int> members;
  // Whether the call is of a subgroup, or makes one.
  bool in_subgroup = false;
  // Whether it follows a call that breaks its group, in the group's order.
  bool doomed = false;
  // Whether its replica has been frozen when it was its turn to end the call.
  bool held_up = false;
};

// What happened in a run, so that tests can tell that it reached far enough.
struct Tally {
  int results = 0;
  int mismatches = 0;
  int failures = 0;
  int timeouts = 0;
  int epochs = 0;
  int rejoins = 0;
  // Times that a replica learned only by reform that its step had committed.
  int late_verdicts = 0;
  int in_place = 0;  // Results that were written where they lie.
  int in_place_failures = 0;
  int folded = 0;  // Results that the replicas have folded themselves.
  int fold_failures = 0;
  int subgroup_failures = 0;
  int refused_subgroups = 0;
  int repeated_reforms = 0;
  int quits_with_sends = 0;  // With a Send or a Recv in flight.
  // Errors that name the first cause behind another replica's reaction to it.
  int relayed_causes = 0;
  int finished_checks = 0;
  int overdue_checks = 0;
  int broken_by_mismatch = 0;
  int all_heard = 0;
  int evictions = 0;
  int small_starts = 0;
  int first_elections = 0;
  int failovers = 0;    // With stored views.
  int depositions = 0;  // Of a resolver that is alive.
};

class Audit {
 public:
  Audit(const Scenario& scenario, const Timeline& timeline);

  void OnFault(const Fault& fault);
  void OnLinked(int worker, int peer) { linked_[worker][peer] = true; }
  // A worker has seen its only link to `peer` close.
  void OnHalfLinkDown(int peer) { half_link_down_[peer] = timeline_.now(); }
  void OnExit(int worker, bool acknowledged);
  void OnGrant(const std::shared_ptr<const cluster::View>& view);
  // A daemon, which must outlive the audit's use, has been told of the view.
  void OnHeard(const cluster::View& view, const Process& daemon);

  // Returns the new replica's pid. `daemon` must outlive the audit's use.
  int OnStart(int worker, const Process& daemon);
  void Suspect(int pid) { replicas_[pid].suspect = true; }
  void OnJoined(int pid, absl::Time asked,
                const absl::StatusOr<server::JoinResult>& result);
  // `excluded` are ranks of the view.
  void OnReform(int pid, const cluster::View& view,
                const std::vector<int>& excluded);
  void OnJobDone() { job_done_ = true; }

  void OnSubmit(Receipt& receipt);
  void OnVote(const Receipt& receipt, bool vote);
  // One of these three ends each call.
  void OnResult(const Receipt& receipt, const Operation& operation,
                const Values& output);
  void OnVerdict(const Receipt& receipt, bool verdict);
  void OnError(const Receipt& receipt, const Operation& operation,
               const absl::Status& error);

  // An attempt at a subgroup has failed for the bad argument of a world rank.
  void OnRefusal(const Receipt& receipt, std::optional<int> dissenter,
                 const absl::Status& error);
  // Calls may take this much longer, as a replica is rightly kept waiting.
  void Allow(absl::Duration wait) {
    allowed_until_ = std::max(allowed_until_, timeline_.now() + wait);
  }
  void Count(int Tally::*count) { ++(tally_.*count); }

  // A replica of that epoch skips the rest of a step, after an error that the
  // others may not have had.
  void OnSkip(uint64_t group_key) { epochs_.at(group_key).out_of_step = true; }
  // Some replica of that epoch has made a call that must break the world.
  void OnFatalMismatch(uint64_t group_key, std::vector<int> culprits);
  // A replica is free to abort, or has waited for that in vain.
  void OnAllHeard(int pid, uint64_t group_key);
  void OnNotAllHeard(int pid);
  Delegates& delegates() { return delegates_; }

  void OnEnd();

  void ExpectOk(const absl::Status& status);
  void Violate(const std::string& what);

  // Whether a cut is there that will be repaired.
  bool AwaitsRepair() const { return timeline_.now() < last_repair_; }
  const cluster::ClusterSpec& spec() const { return spec_; }
  // The first, or empty.
  const std::string& violation() const { return violation_; }
  const Tally& tally() const { return tally_; }

 private:
  struct Replica {
    int worker = 0;
    const Process* daemon = nullptr;
    bool suspect = false;
    // The last epoch that it joined, and the steps that it knows committed.
    int64_t epoch = 0;
    int64_t committed = 0;
    uint64_t run = 0;
    std::vector<int> excluded;  // Pids, by its last reform.
  };

  struct VoteTally {
    int ayes = 0;
    int noes = 0;
    std::optional<bool> verdict;
  };

  struct GroupState {
    std::shared_ptr<const cluster::View> view;
    int serial = 0;  // In the order of granting.
    absl::Time granted;
    int64_t committed = 0;              // What its members must be told.
    std::vector<bool> joined_promptly;  // By rank.
    int joined = 0;
    // The last step that any member began before a later epoch had one.
    int64_t last_step = -1;
    std::map<int64_t, VoteTally> tallies;  // By step.
    // Of each mismatch that breaks it.
    std::vector<std::vector<int>> culprits;
    bool out_of_step = false;
    std::vector<const Process*> hearers;
  };

  bool Has(Fault::Kind kind) const;
  bool MayBlame(const Receipt& receipt, int rank) const;
  bool MayFail(const Receipt& receipt) const;
  void CheckBlame(const Receipt& receipt, const absl::Status& error);
  bool MustFinish() const;
  absl::Duration NoticeOf(const Fault& fault, const Receipt& receipt) const;
  void CheckRivals(const GroupState& epoch);
  void CheckRanks(const cluster::View& view, const Replica& replica);
  void CheckTime(int pid, absl::Time deadline, absl::string_view what);
  void CheckEnd(const Receipt& receipt, bool succeeded);

  const Scenario& scenario_;
  const Timeline& timeline_;
  const cluster::ClusterSpec spec_;

  std::vector<Fault> faults_;  // Those that have struck.
  absl::Time last_fault_ = absl::InfinitePast();
  absl::Time last_repair_ = absl::InfinitePast();
  absl::Time allowed_until_ = absl::InfinitePast();
  // Whether any of them may be noticed at all.
  bool harmed_ = false;
  // By worker, and by what another worker it has been linked with.
  std::vector<std::vector<bool>> linked_;
  std::vector<bool> linked_with_victim_;
  bool victim_was_linked_ = false;            // With the fault's other host.
  std::map<int, absl::Time> half_link_down_;  // By worker.

  std::vector<Replica> replicas_ = {{}};   // By pid, from 1.
  std::map<uint64_t, GroupState> epochs_;  // By group key.
  int newest_joined_ = 0;                  // A serial.
  uint64_t newest_run_ = 0;
  bool resolver_exited_ = false;
  bool job_done_ = false;

  std::string violation_;
  Delegates delegates_;
  Tally tally_;
};

}  // namespace muster::sim
