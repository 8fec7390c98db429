// All that a daemon decides, with none of its I/O. It has what a worker's jobs
// share, its devices and its links, and hands each event to the job that it is
// for. A named job is here from its first replica to its last.
//
// It is a state machine. Events and the time come in as arguments, and one
// thread calls it. musterd drives it from gRPC and shared memory, and the
// simulator in tests/sim drives the same code from queues and a fake clock.

#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "cluster/resolver/view.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/engine/frame.h"
#include "server/worker/device_contest.h"
#include "server/worker/job.h"
#include "server/worker/lazy_links.h"

namespace muster::server {

// How often Tick wants calling. After a longer gap, call it before all else.
inline constexpr absl::Duration kTick = absl::Milliseconds(50);
// How long to wait for MayExit. Peers that stall for less than the default
// heartbeat timeout must still get all that they are owed.
inline constexpr absl::Duration kGoodbyeTimeout = absl::Seconds(6);

class Node {
 public:
  // No method calls back into the node.
  class Observer {
   public:
    virtual ~Observer() = default;
    virtual void OnJobBegins(Job& job) = 0;
    virtual void OnJobEnds(Job& job) = 0;
  };

  struct Admission {
    absl::StatusOr<int> device;
    // Of an error: whether the request may fare better in a moment.
    bool transient = false;
  };

  // By cluster::JobIdOf, so that the one without a name comes first.
  using Jobs = std::map<uint64_t, Job>;
  // Each with the name of its job.
  using EndedCalls =
      std::deque<std::pair<std::string, collectives::FlightRecorder::Entry>>;

  Node(Identity self, Network& network);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  // To an observer, the jobs that are here begin as it comes, and end as it
  // goes.
  void AddObserver(Observer& observer);
  void RemoveObserver(Observer& observer);

  // From replicas, which Attach names by their device. `listener` must last
  // until Detach.
  Admission Attach(const AttachRequest& request, Listener& listener,
                   absl::Time now);
  // It holds until the next Attach or Detach.
  Job& JobOf(int device) { return *job_of_device_[device]; }
  const Job& JobOf(int device) const { return *job_of_device_[device]; }
  // Answers Listener::AskForStack.
  void OnStack(int device, collectives::Stack stack, absl::Time now);
  // `how` is as for Job::Leave.
  void Detach(int device, absl::string_view how, absl::Time now);

  // From other workers. Frames may come before the links are up, which for a
  // worker that dials lazily means the control link. Links that this worker has
  // reset are not reported down.
  void OnLinksUp(int worker, uint64_t incarnation);
  void OnLinksDown(int worker, absl::Time now);
  void OnFrame(int worker, uint64_t incarnation, collectives::Frame frame,
               absl::Time now);
  // Part of a frame arrived on the data link that long ago.
  void OnDataBytes(int worker, absl::Duration ago) {
    peers_.OnDataBytes(worker, ago);
  }

  // From the resolver. A view has passed Validate.
  void OnResolverUp();
  void OnResolverDown(absl::string_view refusal = "") {
    resolver_.OnDown(refusal);
  }
  void OnAnnouncement(const cluster::Announcement& news, absl::Time now);

  // Moves a bounded amount of data, and returns whether there was any to move.
  bool Advance(absl::Time now);
  void Tick(absl::Time now);

  // Says goodbye to the other workers, once every replica has detached. They
  // close their links when they have read all that this worker sent, and until
  // then its exit could still fail their calls.
  void SayGoodbye();
  bool MayExit() const { return leaving_ && unacknowledged_.empty(); }

  // Whether any call is under way here.
  bool in_call() const;
  // How many it has received.
  int64_t heartbeats() const { return heartbeats_; }
  const Identity& self() const { return self_; }
  const DeviceTable& devices() const { return devices_; }
  ResolverClient& resolver() { return resolver_; }
  const ResolverClient& resolver() const { return resolver_; }
  const FailureDetector& peers() const { return peers_; }
  StackCollector& stacks() { return stacks_; }
  const Jobs& jobs() const { return jobs_; }
  // The last that it has been told of, whichever job's; or null.
  const cluster::View* last_view() const { return last_view_.get(); }
  // The last few thousand of jobs that are no longer here.
  const EndedCalls& ended_calls() const { return ended_calls_; }

 private:
  Job& unnamed() { return jobs_.begin()->second; }
  Job& FindOrAdd(const std::string& name);
  // Puts the device's replica into a job, and takes it out of its job.
  void Enter(int device, const std::string& name, const cluster::Terms& terms,
             absl::Time now);
  void Exit(int device);
  void EndIfEmpty(Job& job);

  void On(const std::shared_ptr<const cluster::View>& view, absl::Time now);
  void On(const cluster::ClusterStatus& status, absl::Time now);
  void On(const cluster::Rejection& rejection, absl::Time now);
  void Dispatch(int worker, uint64_t incarnation, collectives::Frame frame,
                absl::Time now);
  void OnGoodbye(int worker, absl::Time now);
  void ForgetLinks(int worker);
  void WakeUp(absl::Duration gap, absl::Time now);
  // Those that no job `keeps`.
  void RenewUnprovenLinks(bool (Job::*keeps)(int worker) const);
  void FindLosses(absl::Time now);
  void SettleContest(absl::Time now);
  void SendHeartbeats(int worker);

  const Identity self_;
  cluster::StallClock clock_;
  FailureDetector peers_;
  LazyLinks network_;
  DeviceTable devices_;
  DeviceContest contest_;
  ResolverClient resolver_;
  StackCollector stacks_;
  collectives::ThreadPool pool_;
  LastFreeze freeze_;
  const NodeContext context_;

  Jobs jobs_;
  std::vector<Job*> job_of_device_;  // Null for one that is free.
  std::vector<Observer*> observers_;
  EndedCalls ended_calls_;
  std::shared_ptr<const cluster::View> last_view_;
  absl::Time last_heartbeat_ = absl::InfinitePast();
  int64_t heartbeats_ = 0;

  // The workers that may have yet to read the last frames of named jobs.
  std::set<int> partners_;
  bool leaving_ = false;
  std::set<int> unacknowledged_;
};

}  // namespace muster::server
