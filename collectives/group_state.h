// One worker's part in one epoch of a group: the life of every call, from its
// submission through the roll call to its result or error.
//
// It is a state machine. Events and the time come in as arguments, and all that
// it does goes out through ports and the outbox. One thread calls it.
//
// An epoch ends in one of two ways. When a replica leaves between calls, those
// that it has finished still run to their end elsewhere and only later ones
// fail. When the epoch breaks, every call fails at once. The first cause wins,
// so a replica that leaves or aborts because of an error is not blamed for it.

#ifndef MUSTER_COLLECTIVES_GROUP_STATE_H_
#define MUSTER_COLLECTIVES_GROUP_STATE_H_

#include <array>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/agreement.h"
#include "collectives/first_cause.h"
#include "collectives/flight_recorder.h"
#include "collectives/frame.h"
#include "collectives/group_view.h"
#include "collectives/match_queue.h"
#include "collectives/pipeline.h"
#include "collectives/plan.h"
#include "collectives/roll_call.h"
#include "collectives/stall_inspector.h"

namespace muster::collectives {

class Gpus;
class NcclEngine;

class GroupState {
 public:
  // `gpus` is null on a worker without any. The last two are what the worker's
  // groups know of each other's calls.
  GroupState(GroupView view, Outbox& outbox, FlightRecorder& recorder,
             ThreadPool& pool, Gpus* gpus, LastErrors& last_errors,
             StallInspector::Elsewhere elsewhere);
  GroupState(const GroupState&) = delete;
  GroupState& operator=(const GroupState&) = delete;
  ~GroupState();

  // From local replicas.
  void Submit(int rank, Submission submission, absl::Time now);
  void Cancel(int rank, const CallBuffers& buffers, absl::Time now);
  void Abort(int rank, absl::string_view reason, absl::Time now);
  // `how` completes "rank 2 ...": kLeft, "died".
  void Leave(int rank, absl::string_view how, absl::Time now);

  // From other workers. Neither minds one that is not in the group.
  void Receive(int worker_id, Frame::Body body, absl::Time now);
  void LoseWorker(int worker_id, absl::string_view why, absl::Time now);
  // The worker is alive, so the ranks at both ends of the link are named.
  void LoseLink(int worker_id, absl::string_view why, absl::Time now);

  // Fails every call, here and on the other workers.
  void Break(const absl::Status& error, absl::Time now);
  // Fails every call here, when the others know already.
  void Fail(const absl::Status& error, absl::Time now);

  // Moves a bounded amount of data, and returns whether there was any to move.
  bool Advance(absl::Time now);
  // Watches timeouts. Call it about every 50 ms.
  void Tick(absl::Time now);
  // Gives a local replica's calls in flight that much longer.
  void ExtendTimeouts(int rank, absl::Duration by);

  const GroupView& view() const { return view_; }
  // Why new calls fail, if they do.
  const absl::Status& error() const { return error_; }
  bool broken() const { return broken_; }
  // What broke it. Other workers are told this and not error(), as their calls
  // may wait for it and not for a replica that has left before.
  const absl::Status& breakage() const { return breakage_; }
  // Whether the worker's replicas have all left, so that losing it is no loss.
  bool has_exited(int worker) const;
  // Whether a local replica is in any call.
  bool in_call() const { return !broken_ && roll_call_.in_flight() > 0; }
  // The steps that local replicas have seen committed in this epoch.
  int64_t commits() const { return commits_; }
  // The calls that the engine has completed here.
  int64_t completed(EngineKind engine) const {
    return completed_[static_cast<int>(engine)];
  }
  const std::list<Call>& calls() const { return roll_call_.calls(); }
  // How many calls without a key a local replica has made.
  int64_t entered(int rank) const {
    return roll_call_.entered(rank - view_.local().first_rank);
  }
  const StallInspector& stall_inspector() const { return stall_inspector_; }

 private:
  // Calls without a key move in the order of their numbers. Keyed calls may be
  // agreed in another order on each worker, so the first worker picks one for
  // all. Separate pipelines keep either kind from waiting for the other. Sends
  // have a pipeline for each pair of workers, in the order of their acks.
  static constexpr int kOrderedLane = 0;
  static constexpr int kKeyedLane = 1;
  static constexpr int kFirstPairLane = 2;

  struct Planned {
    Call* call = nullptr;
    Plan plan;
  };

  // Pipelines are made when they are first used.
  Pipeline& PipelineAt(int id);
  Pipeline& PipelineOf(const Instance& instance) {
    return PipelineAt(instance.key ? kKeyedLane : kOrderedLane);
  }
  Pipeline& PairLane(int from, int to) {
    return PipelineAt(kFirstPairLane + from * view_.num_workers() + to);
  }
  // Null unless `worker` has a part in the pipeline.
  Pipeline* SharedLane(int id, int worker);
  bool IsRank(int rank) const { return rank >= 0 && rank < view_.size(); }
  bool IsOn(int worker, int rank) const {
    return IsRank(rank) && view_.members[rank].worker == worker;
  }

  void NoteActivity(int rank, const Call& call, absl::Time now);
  absl::Status Admit(int rank, const Submission& submission) const;
  void Conclude(Call& call, absl::Time now);
  void Move(Call& call, Plan plan);
  void LaunchKeyed();
  void Depart(const Departure& departure, absl::Time now);
  // Breaks the epoch for a local replica's own action.
  void BreakFor(int rank, absl::string_view event, absl::Time now);
  // The error for an action that followed `cause`, which may be OK.
  absl::Status Excuse(const absl::Status& error,
                      const absl::Status& cause) const;
  // Whether `error` takes the place of what departures have left in error_.
  bool Overrides(const absl::Status& error) const;

  // In epoch_pairs.cc.
  void SubmitPair(int rank, Submission submission, absl::Time now);
  absl::Status PartnerError(int rank, int partner) const;
  void FailIfForsaken(Call& call, absl::Time now);
  void Match(const SendRequest& send_request, Call& recv, absl::Time now);
  void Accept(const SendRequest& send_request, Call& recv,
              const absl::StatusOr<Outcome>& outcome, EngineKind engine,
              absl::Time now);
  void MovePair(Call& call, int64_t id, int from, int to, EngineKind engine);
  void On(int worker, SendRequest send_request, absl::Time now);
  void On(int worker, const SendAck& send_ack, absl::Time now);

  // In epoch_nccl.cc.
  NcclEngine& Nccl();
  void NoteHint(const Call& call);
  void MoveByNccl(Call& call, Plan plan);
  bool AdvanceNccl(absl::Time now);
  void On(int worker, const NcclId& nccl, absl::Time now);
  void On(int worker, const NcclVote& vote, absl::Time now);

  void On(int worker, Row row, absl::Time now);
  void On(int worker, Segment segment, absl::Time now);
  void On(int worker, const Credit& credit, absl::Time now);
  void On(int worker, const NextKeyed& next_keyed, absl::Time now);
  void On(int worker, const Departure& departure, absl::Time now);
  void On(int worker, const Goodbye& goodbye, absl::Time now);
  void On(int worker, const collectives::Break& broke, absl::Time now);
  void On(int worker, const StallQuery& stall_query, absl::Time now);
  void On(int worker, StallReport stall_report, absl::Time now);
  // GroupTable takes those of subgroups, and the world is never refused.
  void On(int /*worker*/, const Refusal& /*refusal*/, absl::Time /*now*/) {}
  void On(int /*worker*/, const Heartbeat& /*beat*/, absl::Time /*now*/) {}
  void Reject(int worker, absl::string_view what, absl::Time now);

  // Frees the call's seats, and tells each port how the call ended.
  void End(Call& call, absl::StatusCode code, absl::Time now,
           absl::FunctionRef<void(int rank, CallBuffers&)> tell);
  void FailCall(Call& call, const absl::Status& error, absl::Time now);
  void TurnAway(int rank, const Submission& submission,
                const absl::Status& error, absl::Time now);
  // Notes that a local replica is told an error, and returns it as it is told.
  absl::Status Tell(int rank, Collective collective, bool asynchronous,
                    const absl::Status& error, absl::Time now);
  void Send(int worker, Frame::Body body);
  void Broadcast(const Frame::Body& body);
  absl::Status Blame(absl::StatusCode code, absl::string_view what,
                     const std::vector<int>& ranks,
                     absl::string_view event) const;

  const GroupView view_;
  Outbox& outbox_;
  FlightRecorder& recorder_;
  ThreadPool& pool_;
  Gpus* const gpus_;
  LastErrors& last_errors_;
  RollCall roll_call_;
  std::vector<Activity> activity_;  // By local replica.
  std::vector<Exit> left_;          // By rank.
  StallInspector stall_inspector_;
  std::map<int, Pipeline> pipelines_;
  MatchQueue match_queue_;

  // Keyed calls that are agreed but not launched, and launches that came early.
  absl::flat_hash_map<int64_t, std::deque<Planned>> unlaunched_;
  std::deque<int64_t> launches_;

  // Made when it is first used.
  std::unique_ptr<NcclEngine> nccl_;
  std::optional<absl::Time> nccl_failed_;
  // Sends that have met their Recv here, and wait for the communicator.
  struct Matched {
    SendRequest send_request;
    Call* recv = nullptr;
    Outcome outcome;
  };
  std::vector<Matched> matched_;
  // The reasons for ignoring a hint that have been logged.
  std::set<std::string> excuses_;

  // By worker.
  std::vector<bool> departed_;
  std::vector<bool> exited_;
  absl::Status error_;
  bool error_told_ = false;  // Whether a call has failed with it.
  // The error of the first departure that was not in good order.
  absl::Status disorder_;
  bool broken_ = false;
  absl::Status breakage_;
  int64_t commits_ = 0;
  std::array<int64_t, 3> completed_ = {};  // By EngineKind.
};

}  // namespace muster::collectives

#endif  // MUSTER_COLLECTIVES_GROUP_STATE_H_
