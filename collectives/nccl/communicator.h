// One worker's ranks of an NCCL communicator, and their launches. No method
// blocks. After any error, hand it to Gpus::Retire.
//
// Only the daemon's thread may call it.

#pragma once

#include <future>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/agreement/group_view.h"
#include "collectives/nccl/gpu_space.h"
#include "collectives/nccl/gpus.h"
#include "collectives/nccl/launch_queue.h"
#include "collectives/nccl/nccl_library.h"
#include "collectives/plan/plan.h"

namespace muster::collectives {

class Communicator {
 public:
  // A local rank's part in a call.
  struct Part {
    int rank = 0;
    std::shared_ptr<const GpuTensors> tensors;
  };

  // The view's members can use NCCL.
  Communicator(Gpus& gpus, const GroupView& view);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  absl::Status Connect(const std::string& id);
  // Whether every rank has connected.
  absl::StatusOr<bool> IsConnected();

  // `turn` is next. It is held, as are the tensors, until the work has ended.
  absl::Status Launch(std::unique_ptr<LaunchQueue::Turn> turn, const Plan& plan,
                      ReduceOp op, std::vector<Part> parts, absl::Time now);
  // The stamps of the launches that have finished since the last time.
  absl::StatusOr<std::vector<int64_t>> Poll();

  // After Abort, only WindDown may be called. It lets go of the launches that
  // have stopped, and returns whether all is over.
  void Abort();
  bool WindDown();

 private:
  struct PendingLaunch {
    // One rank's.
    struct RankWork {
      const Nccl::Endpoint* endpoint = nullptr;
      std::shared_ptr<const GpuTensors> tensors;
      GpuMemory::Block scratch;
      std::vector<GpuCopy> after;
    };

    std::unique_ptr<LaunchQueue::Turn> turn;
    std::vector<RankWork> ranks;
    // Whether NCCL has put its kernels on the streams. Until then, a thread of
    // its own may do so at any time.
    bool enqueued = false;
  };

  absl::StatusOr<std::vector<NcclOp>> Prepare(const Plan& plan, ReduceOp op,
                                              PendingLaunch::RankWork& work,
                                              absl::Time now);
  absl::StatusOr<bool> HasFinished(PendingLaunch& launch);

  Gpus& gpus_;
  const Nccl& nccl_;
  const int size_;
  std::vector<Nccl::Endpoint> endpoints_;  // By local replica.
  bool connected_ = false;
  std::list<PendingLaunch> launches_;
  std::vector<std::future<void>> aborts_;
};

}  // namespace muster::collectives
