// All that a daemon decides, with none of its I/O: it routes replicas' calls
// and peers' frames into the current epoch, and moves from one epoch to the
// next.
//
// It is a state machine. Events and the time come in as arguments, and one
// thread calls it. musterd drives it from gRPC and shared memory, and the
// simulator in tests/sim drives the same code from queues and a fake clock.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "cluster/resolver/view.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/engine/frame.h"
#include "collectives/group/flight_recorder.h"
#include "collectives/group/group_table.h"
#include "server/worker/failure_detector.h"
#include "server/worker/membership.h"
#include "server/worker/network.h"
#include "server/worker/stack_collector.h"
#include "server/worker/subgroup_rendezvous.h"

namespace muster::server {

// How often Tick wants calling. After a longer gap, call it before all else.
inline constexpr absl::Duration kTick = absl::Milliseconds(50);
// How long to wait for MayExit. Peers that stall for less than the default
// heartbeat timeout must still get all that they are owed.
inline constexpr absl::Duration kGoodbyeTimeout = absl::Seconds(6);

class Worker {
 public:
  Worker(Identity self, Network& network);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  // From replicas, which Attach names by their device.
  absl::StatusOr<int> Attach(const AttachRequest& request, Listener& listener,
                             absl::Time now);
  void Submit(int device, collectives::Submission submission, absl::Time now);
  void Cancel(int device, const collectives::CallBuffers& buffers,
              absl::Time now);
  // `group` is a subgroup's key, or 0 for the world.
  void Abort(int device, uint64_t group, absl::string_view reason,
             absl::Time now);
  // As that of GroupTable, and nothing for a replica outside the epoch.
  std::optional<collectives::GroupTable::Member> FindMember(int device,
                                                            uint64_t group);
  void Open(int device, SubgroupRequest request, absl::Time now);
  void Close(int device, uint64_t group, absl::string_view how, absl::Time now);
  // It takes the place of an earlier Reform that has yet to be answered.
  void Reform(int device, int min_size, absl::Duration timeout, absl::Time now);
  // For a replica whose wait for its last Reform was interrupted. The others
  // may complete that one and go on, or may call Reform again, so it follows
  // what they do.
  void RepeatReform(int device, int min_size, absl::Duration timeout,
                    absl::Time now) {
    membership_.Repeat(device, min_size, timeout, now);
  }
  // Gives all that the replica waits for that much longer.
  void ExtendTimeouts(int device, absl::Duration by);
  // Answers Listener::AskForStack.
  void OnStack(int device, collectives::Stack stack, absl::Time now);
  // `how` completes "rank 2 ...": "left", "died".
  void Detach(int device, absl::string_view how, absl::Time now);

  // From other workers. Frames may come before both links are up. Links that
  // this worker has reset are not reported down.
  void OnLinksUp(int worker, uint64_t incarnation);
  void OnLinksDown(int worker, absl::Time now);
  void OnFrame(int worker, uint64_t incarnation, collectives::Frame frame,
               absl::Time now);

  // Part of a frame arrived on the data link that long ago.
  void OnDataBytes(int worker, absl::Duration ago) {
    peers_.OnDataBytes(worker, ago);
  }

  // From the resolver. The view has passed Validate.
  void OnResolverUp() { membership_.OnResolverUp(); }
  void OnResolverDown(absl::string_view refusal = "") {
    membership_.OnResolverDown(refusal);
  }
  void OnView(std::shared_ptr<const cluster::View> view, absl::Time now);
  void OnJoinStatus(cluster::JoinStatus join_status, absl::Time now);

  // Moves a bounded amount of data, and returns whether there was any to move.
  bool Advance(absl::Time now) { return groups_ && groups_->Advance(now); }
  void Tick(absl::Time now);

  // Says goodbye to the other workers, once every replica has detached. They
  // close their links when they have read all that this worker sent, and until
  // then its exit could still fail their calls.
  void SayGoodbye();
  bool MayExit() const { return leaving_ && unacknowledged_.empty(); }

  // Whether any call is under way here.
  bool in_call() const { return groups_ && groups_->in_call(); }
  const Identity& self() const { return self_; }
  const Membership& membership() const { return membership_; }
  const FailureDetector& peers() const { return peers_; }
  const collectives::FlightRecorder& recorder() const { return recorder_; }
  collectives::FlightRecorder& recorder() { return recorder_; }
  StackCollector& stacks() { return stacks_; }
  // Null unless this worker is in the newest view that it knows.
  const collectives::GroupTable* groups() const {
    return groups_ ? &*groups_ : nullptr;
  }

 private:
  // A frame of an epoch that the resolver has yet to tell this worker of.
  struct EarlyFrame {
    int worker = 0;
    uint64_t incarnation = 0;
    collectives::Frame frame;
  };

  // OK if the replica is in the current epoch.
  const absl::Status& ErrorOf(int device) const {
    return membership_.replicas()[device]->rank.status();
  }
  collectives::WorldRank RankOf(int device) const {
    return collectives::WorldRank{*membership_.replicas()[device]->rank};
  }
  const collectives::GroupState& world() const { return groups_->world(); }
  bool IsMember(int worker) const {
    return groups_ &&
           world().view().FindWorker(collectives::WorkerId{worker}) >= 0;
  }
  void Leave(int device, absl::string_view how, absl::Time now);
  void Hold(EarlyFrame early, absl::Time now);
  void Deliver(int worker, uint64_t incarnation, collectives::Frame frame,
               absl::Time now);
  void Lose(int worker, absl::string_view why, absl::Time now);
  void ReviewRepeats(absl::Time now);
  void WakeUp(absl::Duration gap, absl::Time now);
  void AskUnanswered();
  void RenewUnprovenLinks();
  void JudgeClosedLinks(absl::Time now);
  void LoseIfStalled(int worker, absl::Time now);
  void SendHeartbeat(int worker);
  // As a frame of the newest view.
  void Send(int worker, collectives::Frame::Body body);
  std::string NameOfWorld() const;
  collectives::GroupView ViewOf(const cluster::View& view) const;

  const Identity self_;
  Network& network_;
  cluster::StallClock clock_;
  Membership membership_;
  FailureDetector peers_;
  collectives::FlightRecorder recorder_;
  collectives::ThreadPool pool_;
  StackCollector stacks_;
  const collectives::GroupContext context_;
  // Both or neither.
  std::optional<collectives::GroupTable> groups_;
  std::optional<SubgroupRendezvous> rendezvous_;

  std::vector<EarlyFrame> early_;
  std::vector<int64_t> early_bytes_;  // By worker.
  absl::Time next_heartbeat_ = absl::InfinitePast();
  // When this worker last woke from being stopped, how long that had lasted,
  // and for how long it had sent no heartbeat by then.
  absl::Time woke_ = absl::InfinitePast();
  absl::Duration stopped_for_;
  absl::Duration silent_for_;
  // The workers that have not shown since then that they still count on it.
  std::vector<int> unanswered_;
  // Those of them that have had time to give this one up, and whose links still
  // seem to be open.
  std::vector<int> unproven_;
  // Those of them whose links have closed, either because they died or because
  // they had given this one up, and when that is to be decided.
  std::vector<int> in_doubt_;
  absl::Time doubt_ends_;

  bool leaving_ = false;
  std::vector<int> unacknowledged_;
};

}  // namespace muster::server
