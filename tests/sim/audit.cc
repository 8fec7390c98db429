#include "tests/sim/audit.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "muster/error.h"

namespace muster::sim {
namespace {

using Kind = Fault::Kind;

constexpr absl::Duration kPromptly = absl::Seconds(1);

// Whether `fault` gives the worker `observer` a reason to blame another.
bool Implicates(const Fault& fault, int observer, int blamed) {
  if (fault.hits_replica() || fault.blameless) return false;
  if (fault.hits_pair()) return blamed == fault.host || blamed == fault.other;
  if (!fault.cuts()) return blamed == fault.host;
  // To each side it is the other that falls silent. Where the other side's word
  // gets through, then or after the repair, it may come first.
  return fault.Cuts(blamed, observer) || fault.kind == Kind::kDeafen ||
         fault.lasts != absl::InfiniteDuration() ||
         (fault.kind == Kind::kMute && observer == fault.host);
}

// -1 for a rank that the subgroup does not have.
std::vector<int> BlamedInWorld(const Receipt& receipt,
                               const absl::Status& error) {
  std::vector<int> ranks = RanksAtFault(error);
  if (receipt.members.empty()) return ranks;
  for (int& rank : ranks)
    rank = rank < std::ssize(receipt.members) ? receipt.members[rank] : -1;
  return ranks;
}

}  // namespace

Audit::Audit(const Scenario& scenario, const Timeline& timeline)
    : scenario_(scenario),
      timeline_(timeline),
      spec_(scenario.Spec()),
      // A latecomer to a job that has started small may find it over.
      harmed_(scenario.start_small),
      linked_(scenario.hosts(), std::vector<bool>(scenario.hosts())) {}

void Audit::OnFault(const Fault& fault) {
  // Two brief faults can add up to a long one.
  harmed_ |= !fault.harmless() || !faults_.empty();
  faults_.push_back(fault);
  last_fault_ = timeline_.now();
  if (fault.cuts() && fault.lasts != absl::InfiniteDuration()) {
    last_repair_ = std::max(last_repair_, last_fault_ + fault.lasts);
  }
  victim_was_linked_ = linked_[fault.host][fault.other];
  linked_with_victim_.clear();
  for (const std::vector<bool>& peers : linked_) {
    linked_with_victim_.push_back(peers[fault.host]);
  }
}

void Audit::OnExit(int worker, bool acknowledged) {
  resolver_exited_ |= scenario_.MayHaveResolver(worker);
  if (!acknowledged && faults_.empty()) {
    Violate(absl::StrCat("Unheard farewell: from h", worker));
  }
}

void Audit::OnGrant(const std::shared_ptr<const cluster::View>& view) {
  const auto [entry, is_new] = epochs_.try_emplace(view->group_key);
  if (!is_new) return;
  std::pair<int64_t, int64_t> latest;
  for (const cluster::Member& member : view->members) {
    const Replica& replica = replicas_[member.pid];
    if (replica.run == view->run)
      latest = std::max(latest, {replica.epoch, replica.committed});
  }
  entry->second = {.view = view,
                   .serial = ++tally_.epochs,
                   .granted = timeline_.now(),
                   .committed = latest.second,
                   .joined_promptly = std::vector<bool>(view->members.size())};
}

// Without etcd, a resolver that restarts may repeat an epoch that cannot run.
void Audit::OnHeard(const cluster::View& view, const Process& daemon) {
  epochs_.at(view.group_key).hearers.push_back(&daemon);
  for (const auto& entry : epochs_) {
    const GroupState& other = entry.second;
    const auto is_members = [&](const Process* hearer) {
      return std::ranges::any_of(
          other.view->members, [&](const cluster::Member& member) {
            return hearer->alive && replicas_[member.pid].daemon == hearer;
          });
    };
    if (scenario_.etcd && entry.first != view.group_key &&
        other.view->run == view.run && other.view->epoch == view.epoch &&
        std::ranges::any_of(other.hearers, is_members))
      Violate(absl::StrCat("Granted twice: epoch ", view.epoch));
  }
}

int Audit::OnStart(int worker, const Process& daemon) {
  replicas_.push_back({.worker = worker, .daemon = &daemon});
  return static_cast<int>(replicas_.size()) - 1;
}

void Audit::OnJoined(int pid, absl::Time asked,
                     const absl::StatusOr<server::JoinResult>& result) {
  CheckTime(pid, asked + kJoinTimeout + kPromptly, "connect or reform");
  if (!result.ok()) {
    const bool is_evicted =
        scenario_.evictions &&
        absl::StrContains(result.status().message(), "was evicted");
    tally_.evictions += is_evicted;
    if (!harmed_ ||
        !(is_evicted || absl::IsDeadlineExceeded(result.status()))) {
      Violate("Needless failure: " + result.status().ToString());
    }
    return;
  }
  const cluster::View& view = *result->view;
  GroupState& epoch = epochs_.at(view.group_key);
  Replica& replica = replicas_[pid];
  const auto size = static_cast<int>(view.members.size());
  const int least = replica.epoch == 0        ? 1
                    : scenario_.min_size == 0 ? scenario_.replicas()
                                              : scenario_.min_size;
  if (view.members[result->rank].pid != pid || size < least ||
      (!harmed_ && size < scenario_.replicas())) {
    Violate(absl::StrCat("Wrong group: r", pid, " is rank ", result->rank,
                         " of ", size));
  }
  CheckRanks(view, replica);
  tally_.small_starts += view.epoch == 1 && size < scenario_.replicas();
  if (view.committed != epoch.committed) {
    Violate(absl::StrCat("Split verdict: r", pid, " is told of ",
                         view.committed, " commits, but the members saw ",
                         epoch.committed));
  }
  if (replica.epoch != view.epoch - 1) {
    ++tally_.rejoins;
  } else if (replica.committed < view.committed) {
    ++tally_.late_verdicts;
  }
  replica.epoch = view.epoch;
  replica.run = view.run;
  newest_run_ = std::max(newest_run_, view.run);
  replica.committed = view.committed;
  epoch.joined_promptly[result->rank] =
      timeline_.now() - epoch.granted < kPromptly;
  newest_joined_ = std::max(newest_joined_, epoch.serial);
  if (++epoch.joined == size) CheckRivals(epoch);
}

void Audit::OnReform(int pid, const cluster::View& view,
                     const std::vector<int>& excluded) {
  replicas_[pid].excluded.clear();
  for (const int rank : excluded)
    replicas_[pid].excluded.push_back(view.members[rank].pid);
}

// Members are in the order of the ranks that they have asked for, and those
// that `replica` has excluded from the next epoch are not in it.
void Audit::CheckRanks(const cluster::View& view, const Replica& replica) {
  std::optional<int> previous;
  for (const cluster::Member& member : view.members) {
    const int devices = scenario_.devices[member.worker];
    const std::optional<int> asked =
        scenario_
            .TermsOf(member.device / devices, member.worker,
                     member.device % devices)
            .rank;
    if (scenario_.NameOf(member.device / devices) != view.job ||
        (asked && asked <= previous))
      Violate(absl::StrCat("Wrong group: r", member.pid, " is out of place"));
    previous = asked;
    if (view.run == replica.run && view.epoch == replica.epoch + 1 &&
        std::ranges::count(replica.excluded, member.pid) > 0)
      Violate(absl::StrCat("Wrong group: r", member.pid, " was excluded"));
  }
}

// An epoch's number is given twice only if the whole cluster has forgotten it.
// The count then starts over, with an epoch of every configured replica.
void Audit::CheckRivals(const GroupState& epoch) {
  const int64_t number = epoch.view->epoch;
  for (const auto& [key, other] : epochs_) {
    if (&other == &epoch || other.view->epoch != number ||
        other.view->run != epoch.view->run ||
        std::cmp_less(other.joined, other.view->members.size())) {
      continue;
    }
    const std::pair serials = std::minmax(epoch.serial, other.serial);
    const auto starts_over = [&](const auto& entry) {
      const GroupState& start = entry.second;
      return start.serial > serials.first && start.serial <= serials.second &&
             start.view->epoch <= number &&
             std::cmp_equal(start.view->members.size(), scenario_.replicas());
    };
    if (std::none_of(epochs_.begin(), epochs_.end(), starts_over))
      Violate(absl::StrCat("Two epochs: both are number ", number));
  }
}

void Audit::OnSubmit(Receipt& receipt) {
  receipt.submitted = timeline_.now();
  GroupState& epoch = epochs_.at(receipt.group_key);
  // A run that is cut off may go on beside the next that has taken its name.
  if (epoch.serial >= newest_joined_ || epoch.view->run != newest_run_) {
    epoch.last_step = std::max(epoch.last_step, receipt.step);
  }
}

void Audit::OnVote(const Receipt& receipt, bool vote) {
  VoteTally& votes = epochs_.at(receipt.group_key).tallies[receipt.step];
  ++(vote ? votes.ayes : votes.noes);
}

void Audit::OnResult(const Receipt& receipt, const Operation& operation,
                     const Values& output) {
  CheckEnd(receipt, /*succeeded=*/true);
  ++tally_.results;
  if (!operation.Culprits().empty() || receipt.doomed ||
      output != operation.ResultOf(receipt.rank)) {
    Violate(absl::StrCat("Wrong result: for r", receipt.pid));
  }
}

void Audit::OnVerdict(const Receipt& receipt, bool verdict) {
  CheckEnd(receipt, verdict);
  GroupState& epoch = epochs_.at(receipt.group_key);
  VoteTally& votes = epoch.tallies[receipt.step];
  if (votes.verdict.value_or(verdict) != verdict ||
      (verdict && std::cmp_not_equal(votes.ayes, epoch.view->members.size()))) {
    Violate(absl::StrCat("Split verdict: for r", receipt.pid));
  }
  if (!verdict && votes.noes == 0 && !MayFail(receipt)) {
    Violate(absl::StrCat("Needless failure: of the commit of r", receipt.pid));
  }
  votes.verdict = verdict;
  if (verdict) ++replicas_[receipt.pid].committed;
}

void Audit::OnError(const Receipt& receipt, const Operation& operation,
                    const absl::Status& error) {
  CheckEnd(receipt, /*succeeded=*/false);
  const std::vector<int> blamed = RanksAtFault(error);
  const auto complain = [&](absl::string_view kind) {
    Violate(
        absl::StrCat(kind, ": r", receipt.pid, " is told: ", error.message()));
  };
  const auto& fatal = epochs_.at(receipt.group_key).culprits;
  if (absl::StrContains(error.message(), "so the group is broken")) {
    ++tally_.broken_by_mismatch;
    if (fatal.empty()) complain("Needless failure");
    if (absl::IsInvalidArgument(error) &&
        std::count(fatal.begin(), fatal.end(), blamed) == 0)
      complain("Wrong blame");
    return;
  }
  if (absl::IsInvalidArgument(error) && !operation.Culprits().empty()) {
    if (operation.BreaksGroup()) complain("Not broken");
    ++tally_.mismatches;
    if (blamed != operation.Culprits()) complain("Wrong blame");
    return;
  }
  if (absl::IsInvalidArgument(error) &&
      epochs_.at(receipt.group_key).out_of_step)
    return;
  const bool timeout = absl::IsDeadlineExceeded(error);
  ++(timeout ? tally_.timeouts : tally_.failures);
  const bool aborted =
      absl::IsCancelled(error) && (Has(Kind::kAbort) || scenario_.fragile);
  if ((!timeout && !aborted && !absl::IsUnavailable(error)) ||
      !MayFail(receipt)) {
    complain("Needless failure");
  }
  if (receipt.in_subgroup) ++tally_.subgroup_failures;
  if (absl::StrContains(error.message(), "had been told"))
    ++tally_.relayed_causes;
  CheckBlame(receipt, error);
}

void Audit::CheckBlame(const Receipt& receipt, const absl::Status& error) {
  const cluster::View& view = *epochs_.at(receipt.group_key).view;
  const auto complain = [&](absl::string_view kind) {
    Violate(
        absl::StrCat(kind, ": r", receipt.pid, " is told: ", error.message()));
  };
  const std::vector<int> blamed = BlamedInWorld(receipt, error);
  // No script has one, as long as all follow it.
  if (absl::StrContains(error.message(), "deadlock")) {
    if (epochs_.at(receipt.group_key).out_of_step) return;
    complain("False deadlock");
  }
  for (const int rank : blamed) {
    if (rank < 0) return complain("Wrong blame");
    if (!MayBlame(receipt, rank)) complain("Wrong blame");
  }
  // Until both have their links, two workers exchange no heartbeats.
  if (faults_.size() == 1 && Has(Kind::kStall) &&
      linked_with_victim_[faults_[0].other] && victim_was_linked_ &&
      (absl::StrContains(error.message(), "has died") ||
       absl::StrContains(error.message(), "is frozen"))) {
    complain("A stall taken for a death");
  }
  if (!blamed.empty() || !scenario_.fragile || faults_.size() != 1) return;
  // The one at fault can only be outside the group, and the text names it.
  bool named = absl::StrContains(error.message(), "has moved on");
  // A frozen daemon is the only one to blame for its own calls' timeouts.
  named |= absl::IsDeadlineExceeded(error) &&
           replicas_[receipt.pid].daemon->thawed > absl::InfinitePast();
  for (int rank = 0; std::cmp_less(rank, view.members.size()); ++rank) {
    named |=
        MayBlame(receipt, rank) && !receipt.members.empty() &&
        std::ranges::count(receipt.members, rank) == 0 &&
        absl::StrContains(error.message(),
                          absl::StrCat("worker:", view.members[rank].worker));
  }
  if (!named) complain("No blame");
}

void Audit::OnRefusal(const Receipt& receipt, std::optional<int> dissenter,
                      const absl::Status& error) {
  CheckEnd(receipt, /*succeeded=*/false);
  ++tally_.refused_subgroups;
  if (dissenter && BlamedInWorld(receipt, error) == std::vector{*dissenter})
    return;
  Violate(absl::StrCat("Wrong blame: r", receipt.pid,
                       " is told: ", error.message()));
}

void Audit::OnFatalMismatch(uint64_t group_key, std::vector<int> culprits) {
  epochs_.at(group_key).culprits.push_back(std::move(culprits));
}

void Audit::OnAllHeard(int pid, uint64_t group_key) {
  ++tally_.all_heard;
  for (const int other : delegates_.trusting(group_key)) {
    Violate(absl::StrCat("Early abort: r", pid, " may abort, and r", other,
                         " has not heard"));
  }
}

void Audit::OnNotAllHeard(int pid) {
  if (faults_.empty()) Violate(absl::StrCat("Late abort: of r", pid));
}

bool Audit::Has(Kind kind) const {
  return std::any_of(faults_.begin(), faults_.end(),
                     [kind](const Fault& fault) { return fault.kind == kind; });
}

bool Audit::MayBlame(const Receipt& receipt, int rank) const {
  if (!harmed_) return false;
  const GroupState& epoch = epochs_.at(receipt.group_key);
  const Replica& blamed = replicas_[epoch.view->members[rank].pid];
  // A worker that exits takes leave only of those in its newest epoch.
  const bool gone = !blamed.daemon->alive && epoch.serial < newest_joined_;
  // One that is late to see a daemon die closes a link to its successor too.
  const auto closed = half_link_down_.find(blamed.worker);
  const bool hung_up =
      closed != half_link_down_.end() && closed->second >= epoch.granted;
  return gone || hung_up || blamed.suspect || !epoch.joined_promptly[rank] ||
         std::any_of(faults_.begin(), faults_.end(), [&](const Fault& fault) {
           // The resolver's host has no part in calls.
           return fault.host < scenario_.workers() &&
                  (!fault.hits_pair() || fault.other < scenario_.workers()) &&
                  Implicates(fault, replicas_[receipt.pid].worker,
                             blamed.worker);
         });
}

bool Audit::MayFail(const Receipt& receipt) const {
  const GroupState& epoch = epochs_.at(receipt.group_key);
  if (!epoch.culprits.empty()) return true;
  const size_t size = epoch.view->members.size();
  for (int rank = 0; std::cmp_less(rank, size); ++rank) {
    if (MayBlame(receipt, rank)) return true;
  }
  return false;
}

// How soon after the only fault, or after its own start, a call must end.
absl::Duration Audit::NoticeOf(const Fault& fault,
                               const Receipt& receipt) const {
  if (fault.kind == Kind::kFreezeReplica) return kCallTimeout + kPromptly;
  // A resolver that ends may have told only some members of an epoch. To those,
  // the rest are as if cut off.
  const GroupState& epoch = epochs_.at(receipt.group_key);
  const bool untold = std::count(epoch.joined_promptly.begin(),
                                 epoch.joined_promptly.end(), false) > 0;
  // A daemon ends with its last replica, perhaps before it has any links.
  if (fault.orderly && !linked_with_victim_[replicas_[receipt.pid].worker])
    return kHeartbeatTimeout + kPromptly;
  if (fault.hits_replica() && !(untold && resolver_exited_)) return kPromptly;
  // A death shows as links that close, to a worker that had them. It ends every
  // call but a Send or a Recv of others.
  const bool half_told =
      scenario_.MayHaveResolver(fault.host) &&
      (epoch.granted >= last_fault_ || (untold && receipt.point_to_point));
  if (fault.ends_daemon() && !half_told &&
      linked_with_victim_[replicas_[receipt.pid].worker]) {
    return kPromptly;
  }
  return kHeartbeatTimeout + kPromptly;
}

void Audit::CheckEnd(const Receipt& receipt, bool succeeded) {
  absl::Duration notice = kPromptly;
  if (faults_.size() == 1) {
    notice = NoticeOf(faults_.front(), receipt);
  } else if (!faults_.empty()) {
    // Only a frozen replica is for the call's own timeout to find.
    notice += Has(Kind::kFreezeReplica) ? kCallTimeout : kHeartbeatTimeout;
  }
  // A daemon does not count its own freeze as its peers' silence.
  const absl::Time since =
      std::max({receipt.submitted, last_fault_, allowed_until_,
                faults_.size() > 1 ? replicas_[receipt.pid].daemon->thawed
                                   : last_fault_});
  const absl::Time deadline =
      std::min(since + notice, receipt.submitted + kCallTimeout + kPromptly);
  if (!receipt.held_up) CheckTime(receipt.pid, deadline, "a call");
  // One that wakes from a freeze may yet finish what the others had begun.
  if (succeeded && receipt.step > epochs_.at(receipt.group_key).last_step) {
    Violate(absl::StrCat("Two epochs: r", receipt.pid,
                         " finished a call of a step that was begun after a "
                         "later epoch"));
  }
}

void Audit::CheckTime(int pid, absl::Time deadline, absl::string_view what) {
  // A frozen daemon tells its replicas nothing.
  deadline = std::max(deadline, replicas_[pid].daemon->thawed + kPromptly);
  if (timeline_.now() <= deadline) return;
  Violate(absl::StrCat("Hang: ", what, " of r", pid, " ended ",
                       absl::FormatDuration(timeline_.now() - deadline),
                       " late"));
}

// Whether enough is left, or comes back, for some replica to finish the job.
bool Audit::MustFinish() const {
  if (!harmed_) return true;
  if (faults_.size() != 1 || scenario_.fragile || scenario_.start_small)
    return false;
  const Fault& fault = faults_.front();
  if (fault.lasts < kJoinTimeout - kPromptly) return true;
  const int resolver = scenario_.resolver_host();
  if (fault.cuts() ? fault.kind > Kind::kSplit
                   : !fault.hits_replica() && fault.host == resolver) {
    return false;
  }
  int lost = fault.hits_replica() ? 1 : 0;
  for (int worker = 0; worker < scenario_.workers(); ++worker) {
    if (fault.cuts() ? fault.Cuts(worker, resolver)
                     : !fault.hits_replica() && worker == fault.host) {
      lost += scenario_.devices[worker];
    }
  }
  // The first epoch takes every replica, and each later one takes the resolver.
  const bool had_begun = std::any_of(
      epochs_.begin(), epochs_.end(),
      [&](const auto& entry) { return entry.second.granted < last_fault_; });
  return had_begun && scenario_.min_size > 0 &&
         scenario_.min_size <= scenario_.replicas() - lost;
}

void Audit::OnEnd() {
  if (!job_done_ && MustFinish()) Violate("No recovery: the job was not done");
}

void Audit::ExpectOk(const absl::Status& status) {
  if (!status.ok()) Violate("Broken protocol: " + status.ToString());
}

void Audit::Violate(const std::string& what) {
  if (!violation_.empty()) return;
  timeline_.Trace("VIOLATION ", what);
  violation_ = what;
}

}  // namespace muster::sim
