// The NCCL engine: runs the plans of one group and epoch on one communicator,
// which it makes when the first comes.
//
// A call's workers vote twice. The first vote says that a worker's tensors are
// ready, and fixes the call's turn in the LaunchQueue. So no kernel ever spins
// for a replica, and a slow one is named as in any other call. The second says
// that a worker's GPUs have finished, and no replica gets the result before all
// have: a rank that is aborted can let its peers' kernels end with garbage, and
// no error.
//
// A GroupState owns it, and only its thread may call it. Destroying it aborts
// the communicator.

#ifndef MUSTER_COLLECTIVES_GPU_NCCL_ENGINE_H_
#define MUSTER_COLLECTIVES_GPU_NCCL_ENGINE_H_

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/frame.h"
#include "collectives/gpu/communicator.h"
#include "collectives/plan.h"
#include "collectives/roll_call.h"

namespace muster::collectives {

class NcclEngine {
 public:
  using CallId = NcclVote::CallId;

  NcclEngine(const GroupView& view, Outbox& outbox, Gpus& gpus);
  NcclEngine(const NcclEngine&) = delete;
  NcclEngine& operator=(const NcclEngine&) = delete;
  ~NcclEngine();

  // Has every worker make the communicator, unless that has begun.
  void Connect();
  bool connected() const { return connected_; }

  // Each of `workers` must add the call, those with one ticket in one order.
  // The plan is not empty, and the call must stay until TakeFinished returns
  // it.
  void Add(Call& call, Plan plan, const CallId& id, std::vector<int> workers);

  // Both return false for a frame that no sound peer would have sent.
  bool Receive(int worker, const NcclId& nccl);
  bool Receive(int worker, const NcclVote& vote);

  // Returns whether anything has happened.
  bool Advance(absl::Time now);
  // The next call that has finished on all its workers, or null.
  Call* TakeFinished();

  // Once it has an error it does nothing more.
  const absl::Status& error() const { return error_; }
  bool has_calls() const { return calls_ > 0; }

 private:
  struct Job {
    Call* call = nullptr;
    Plan plan;
    CallId id;
    std::vector<int> workers;
    // From this worker's first vote until the launch.
    std::vector<Communicator::Part> parts;
    std::unique_ptr<LaunchQueue::Turn> turn;
  };
  // The jobs of one ticket, and the votes that they have yet to use. Each
  // worker's n-th vote of a kind is for the n-th job.
  struct VoteTally {
    struct Votes {
      std::deque<int64_t> stamps;
      int finishes = 0;
    };

    std::deque<std::unique_ptr<Job>> jobs;
    size_t proposed = 0;  // How many of them this worker has voted for.
    size_t settled = 0;
    std::map<int, Votes> votes;  // By worker.
  };

  void Start(const std::string& id);
  bool Propose(Job& job);
  void Vote(const Job& job, int64_t stamp);
  void Count(int worker, const NcclVote& vote);
  void CloseRounds(const CallId& id);
  bool LaunchNext(absl::Time now);
  void Send(int worker, Frame::Body body);

  const GroupView& view_;
  Outbox& outbox_;
  Gpus& gpus_;
  bool asked_ = false;
  std::unique_ptr<Communicator> communicator_;
  bool connected_ = false;
  absl::Status error_;

  std::map<CallId, VoteTally> tallies_;
  int64_t calls_ = 0;
  int64_t unused_votes_ = 0;
  // Each job is in at most one of these.
  std::list<Job*> unready_;
  std::map<int64_t, Job*> settled_;  // By stamp.
  std::map<int64_t, Job*> launched_;
  std::deque<Call*> finished_;
};

}  // namespace muster::collectives

#endif  // MUSTER_COLLECTIVES_GPU_NCCL_ENGINE_H_
