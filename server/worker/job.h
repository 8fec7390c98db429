// One job on one worker: it routes the calls of the job's replicas and its
// peers' frames into the current epoch, and moves from one epoch to the next.
// Jobs share nothing but their node's links and devices. A state machine; a
// Node owns it.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "cluster/resolver/view.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/engine/frame.h"
#include "collectives/group/flight_recorder.h"
#include "collectives/group/group_table.h"
#include "server/worker/attendance.h"
#include "server/worker/early_frames.h"
#include "server/worker/failure_detector.h"
#include "server/worker/last_freeze.h"
#include "server/worker/membership.h"
#include "server/worker/stack_collector.h"
#include "server/worker/subgroup_rendezvous.h"

namespace muster::server {

// What a node's jobs share. It must outlive them.
struct NodeContext {
  const Identity& self;
  const cluster::StallClock& clock;
  Network& network;
  const FailureDetector& peers;
  DeviceTable& devices;
  ResolverClient& resolver;
  StackCollector& stacks;
  collectives::ThreadPool& pool;
  LastFreeze& freeze;
  // Runs before a replica asks for an epoch.
  std::function<void()> renew_links;
};

class Job final : private collectives::Outbox,
                  private collectives::StackSource {
 public:
  Job(std::string name, const NodeContext& node);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // From the job's replicas, which are named by their device.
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
  void Reform(int device, const ReformRequest& request, absl::Time now);
  // For a replica whose wait for its last Reform was interrupted. The others
  // may complete that one and go on, or may call Reform again, so it follows
  // what they do.
  void RepeatReform(int device, const ReformRequest& request, absl::Time now) {
    membership_.Repeat(device, request, now);
  }
  // Gives all that the replica waits for that much longer.
  void ExtendTimeouts(int device, absl::Duration by);
  // Of the current epoch. `how` completes "rank 2 ...": "left", "died".
  void Leave(int device, absl::string_view how, absl::Time now);

  // From its node, as the methods of that. The first returns false if the
  // worker has sent too much, and its links must close.
  bool OnFrame(int worker, uint64_t incarnation, collectives::Frame frame,
               absl::Time now);
  void OnView(std::shared_ptr<const cluster::View> view, absl::Time now);
  void OnJoinStatus(cluster::JoinStatus join_status, absl::Time now);
  void OnLinksDown(int worker, absl::Time now);
  void OnStack(absl::Time now) {
    if (groups_) groups_->ReportStalls(now);
  }
  // `why` completes "worker:2 ...".
  void Lose(int worker, absl::string_view why, absl::Time now);
  // If the node has found the worker's links stalled. It comes before any other
  // loss of the worker, which then only repeats it.
  void LoseIfStalled(int worker, absl::Time now);
  // Asks the workers that may have given this one up while it was stopped.
  void AskUnanswered();
  // Decides now whom to blame for links that closed just after that.
  void JudgeClosedLinks(absl::Time now);
  bool Advance(absl::Time now) { return groups_ && groups_->Advance(now); }
  void Tick(absl::Time now);
  // On the control link. It repeats any break of the world.
  void SendHeartbeat(int worker);
  // As a frame of the newest view.
  void Send(int worker, collectives::Frame::Body body);
  // Once its last replica has gone. All that it still owes are the frames for
  // links that are being made.
  void DropFramesOfLostWorkers();
  // Whatever happens from here on is no reason to fail the others' calls.
  void Stop();

  // Whether both workers are in the current epoch, and whether that may yet
  // have calls.
  bool Includes(int worker) const;
  bool Needs(int worker) const;
  bool in_call() const { return groups_ && groups_->in_call(); }
  const std::string& name() const { return name_; }
  Membership& membership() { return membership_; }
  const Membership& membership() const { return membership_; }
  Attendance& attendance() { return attendance_; }
  collectives::FlightRecorder& recorder() { return recorder_; }
  const collectives::FlightRecorder& recorder() const { return recorder_; }
  // Null unless this worker is in the newest view that it knows.
  const collectives::GroupTable* groups() const {
    return groups_ ? &*groups_ : nullptr;
  }

 private:
  void Send(collectives::WorkerId worker, collectives::Frame frame) override;
  void Log(absl::string_view message) override;
  void Ask(collectives::WorldRank rank, absl::Time now) override;
  std::optional<collectives::Stack> Find(collectives::WorldRank rank,
                                         absl::Time asked,
                                         absl::Time now) const override;

  // OK if the replica is in the current epoch.
  const absl::Status& ErrorOf(int device) const {
    return membership_.replica(device).rank.status();
  }
  collectives::WorldRank RankOf(int device) const {
    return collectives::WorldRank{*membership_.replica(device).rank};
  }
  const collectives::GroupState& world() const { return groups_->world(); }
  bool IsEarly(const collectives::Frame& frame) const;
  void Deliver(int worker, uint64_t incarnation, collectives::Frame frame,
               absl::Time now);
  void EndEpoch(int64_t next, absl::Time now);
  void ReviewRepeats(absl::Time now);
  std::string NameOfWorld() const;
  collectives::GroupView ViewOf(const cluster::View& view) const;

  const std::string name_;
  const uint64_t id_;
  const NodeContext& node_;
  Membership membership_;
  Attendance attendance_;
  collectives::FlightRecorder recorder_;
  const collectives::GroupContext context_;
  // Both or neither.
  std::optional<collectives::GroupTable> groups_;
  std::optional<SubgroupRendezvous> rendezvous_;
  EarlyFrames early_;

  // The workers whose links have closed just after this one was stopped, either
  // because they died or because they had given it up, and when that is to be
  // decided.
  std::vector<int> in_doubt_;
  absl::Time doubt_ends_;
};

}  // namespace muster::server
