// The engine that moves tensors over NCCL. It runs the plans of one group and
// epoch on one communicator, which it makes when the first comes.
//
// A call's workers vote twice. The first vote says that a worker's tensors are
// ready, and fixes the call's turn in the LaunchQueue. So no kernel ever spins
// for a replica, and a slow one is named as in any other call. The second says
// that a worker's GPUs have finished, and no replica gets the result before all
// have: a rank that is aborted can let its peers' kernels end with garbage, and
// no error.

#pragma once

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "collectives/engine/engine.h"
#include "collectives/nccl/communicator.h"

namespace muster::collectives {

class NcclEngine final : public Engine {
 public:
  // All three must outlive it.
  NcclEngine(const GroupView& view, Outbox& outbox, Gpus& gpus);
  NcclEngine(const NcclEngine&) = delete;
  NcclEngine& operator=(const NcclEngine&) = delete;
  ~NcclEngine() override;

  bool Connect() override;
  void Add(Call& call, Plan plan,
           const std::optional<MatchedSend>& send) override;
  void Receive(int worker, Frame::Body frame) override;
  bool Advance(absl::Time now) override;
  Call* TakeFinished() override;
  bool idle() const override { return calls_ == 0; }
  const absl::Status& error() const override { return error_; }

 private:
  using CallId = NcclVote::CallId;

  struct Job {
    Call* call = nullptr;
    Plan plan;
    CallId id;
    std::vector<int> workers;
    // From this worker's first vote until the launch.
    std::vector<Communicator::Part> parts;
    std::unique_ptr<LaunchQueue::Turn> turn;
  };
  // The jobs of one id, and the votes that they have yet to use. Each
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

  // Both return false for a frame that no sound peer would have sent.
  bool OnId(int worker, const NcclId& nccl);
  bool OnVote(int worker, const NcclVote& vote);
  void Start(const std::string& id);
  bool Run(absl::Time now);
  bool Propose(Job& job);
  void Vote(const Job& job, int64_t stamp);
  void Count(int worker, const NcclVote& vote);
  void CloseRounds(const CallId& id);
  bool LaunchNext(absl::Time now);

  const GroupView& view_;
  Outbox& outbox_;
  Gpus& gpus_;
  bool asked_ = false;
  std::unique_ptr<Communicator> communicator_;
  bool connected_ = false;
  // NCCL's own error, after which nothing more is done, and when it came.
  absl::Status failure_;
  std::optional<absl::Time> failed_at_;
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
