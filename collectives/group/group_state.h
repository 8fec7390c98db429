// One worker's part in one group for one epoch. It takes each call from its
// submission through the roll call, and then answers it or hands it to an
// engine. A check has no engine here, and lasts until the replicas say that
// their delegate has finished it.
//
// It is a state machine. Events and the time come in as arguments, and all that
// it does goes out through the calls' buffers and the outbox. One thread calls
// it.
//
// A group ends in one of two ways. When a replica leaves between calls, those
// that it has finished still run to their end elsewhere and only later ones
// fail. When the group breaks, every call fails at once. The first cause wins,
// so a replica that leaves or aborts because of an error is not blamed for it.

#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/group/call_finisher.h"
#include "collectives/group/call_history.h"
#include "collectives/group/departures.h"
#include "collectives/group/engines.h"
#include "collectives/group/point_to_point.h"
#include "collectives/group/roll_call.h"
#include "collectives/group/row_exchange.h"
#include "collectives/group/stack_source.h"
#include "collectives/group/watchers.h"

namespace muster::collectives {

// What all groups of a worker share. It must outlive them.
struct GroupContext {
  Outbox& outbox;
  FlightRecorder& recorder;
  ThreadPool& pool;
  StackSource& stacks;
  // Null on a worker without NCCL.
  EngineFactory make_nccl_engine;
};

class GroupState {
 public:
  // All of the worker's groups share `last_errors`.
  GroupState(GroupView view, const GroupContext& context,
             LastErrors& last_errors);
  GroupState(const GroupState&) = delete;
  GroupState& operator=(const GroupState&) = delete;

  // From local replicas.
  void Submit(int rank, Submission submission, absl::Time now);
  void Cancel(int rank, const CallBuffers& buffers, absl::Time now);
  void Abort(int rank, absl::string_view reason, absl::Time now);
  // Gives the replica's calls in flight that much longer.
  void ExtendTimeouts(int rank, absl::Duration by);
  // `how` completes "rank 2 ...": kLeft, "died".
  void Leave(int rank, absl::string_view how, absl::Time now);
  // Breaks the group as Leave would, for a replica that is about to.
  void AnnounceLeaving(int rank, absl::Time now);
  // The replica's delegate has finished the call of a check.
  void OnFinished(int rank, const CallBuffers& buffers, absl::Time now);
  void Watch(int rank, std::shared_ptr<Watcher> watcher);
  void OnHeard(int rank) { watchers_.OnHeard(rank); }

  // From other workers. None minds one that is not in the group.
  void Receive(WorkerId from, Frame::Body body, absl::Time now);
  void LoseWorker(WorkerId id, absl::string_view why, absl::Time now);
  // The worker is alive, so the ranks at both ends of the link are named.
  void LoseLink(WorkerId id, absl::string_view why, absl::Time now);
  // Another worker's replica has left this group, or one that holds it.
  void OnDeparture(const Departure& departure, absl::Time now) {
    Depart(departure, departure.event, now);
    BreakIf(finisher_.launch_error(), now);
  }

  // Fails every call, here and on the other workers.
  void Break(const absl::Status& error, absl::Time now);
  // Fails every call here, when the others know already.
  void Fail(const absl::Status& error, absl::Time now);

  // Moves a bounded amount of data, and returns whether there was any to move.
  bool Advance(absl::Time now);
  // Call it about every 50 ms. Timeouts are for a StallInspector to watch.
  void Tick();

  const GroupView& view() const { return view_; }
  // Why new calls fail, if they do.
  const absl::Status& error() const {
    return broken() ? error_ : departures_.error();
  }
  bool broken() const { return !breakage_.ok(); }
  // What broke it. Other workers are told this and not error(), as their calls
  // may wait for it and not for a replica that has left before.
  const absl::Status& breakage() const { return breakage_; }
  const Departures& departures() const { return departures_; }
  // Whether a local replica is in any call.
  bool in_call() const { return !broken() && roll_call_.in_flight() > 0; }
  // Whether Advance has nothing to do before the next submission or frame.
  bool idle() const { return calls().empty() && !engines_.has_nccl(); }
  // The steps that local replicas have seen committed in this epoch.
  int64_t commits() const { return commits_; }
  int64_t completed(EngineKind engine) const {
    return finisher_.completed(engine);
  }
  const std::list<Call>& calls() const { return roll_call_.calls(); }
  // How many calls without a key a local replica has made.
  int64_t entered(int rank) const {
    return roll_call_.entered(view_.LocalOf(rank));
  }
  const RollCall& roll_call() const { return roll_call_; }
  const RowExchange& exchange() const { return *exchange_; }
  const Watchers& watchers() const { return watchers_; }

 private:
  void Enter(int rank, Submission submission, absl::Time now);
  absl::Status Admit(int rank, const Submission& submission) const;
  // For a call whose table is complete.
  void Conclude(Call& call, absl::Time now);
  void AnswerInline(Call& call, const Agreement& agreement, const Plan& plan,
                    absl::Time now);
  void WarnIfHintIsIgnored(const Call& call);
  // " during all_reduce #3", for the oldest call that the replica is in, if
  // any.
  std::string DuringUnfinished(int rank) const;
  Call* FindCall(int rank, const CallBuffers& buffers);
  void Depart(const Departure& departure, absl::string_view how,
              absl::Time now);
  // For want of a replica that has left.
  void FailUnanswerable(Call& call, absl::Time now);
  void BreakIf(const absl::Status& error, absl::Time now) {
    if (!error.ok()) Break(error, now);
  }
  // For something that a local replica has done.
  void BreakFor(int rank, absl::string_view action, absl::Time now);
  // Whether `error` takes the place of the one that departures have caused.
  bool Overrides(const absl::Status& error) const;
  void Broadcast(const Frame::Body& body);

  // Each returns the error for which the group must break, if it must.
  absl::Status On(int worker, Row row, absl::Time now);
  absl::Status TakeRelayedRows(absl::Time now);
  absl::Status AddRow(int worker, Row row, absl::Time now);
  absl::Status On(int worker, const Departure& departure, absl::Time now);
  absl::Status Route(int worker, Frame::Body body, absl::Time now);
  absl::Status PassToEngine(EngineKind kind, int worker, Frame::Body body);

  const GroupView view_;
  Outbox& outbox_;
  FlightRecorder& recorder_;
  LastErrors& last_errors_;
  RollCall roll_call_;
  Departures departures_;
  CallFinisher finisher_;
  Watchers watchers_;
  CallHistory history_;
  Engines engines_;
  PointToPoint point_to_point_;
  const std::unique_ptr<RowExchange> exchange_;
  // Once a replica has left: how many tables relays bring in all.
  std::optional<int64_t> last_relayed_;

  // Both are OK until it breaks.
  absl::Status error_;
  absl::Status breakage_;
  // Whether a call has failed with the error of the departures.
  bool error_told_ = false;
  int64_t commits_ = 0;
  // The reasons for ignoring a hint that have been logged.
  std::set<std::string> warned_of_;
};

}  // namespace muster::collectives
