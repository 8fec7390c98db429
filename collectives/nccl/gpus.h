// The GPUs that a daemon holds, and what all its groups share on them: streams,
// memory, the order of launches, and communicators that are being aborted.
//
// It must outlive every group and session. Only the daemon's thread may call
// it.

#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/cuda/cuda_library.h"
#include "collectives/nccl/gpu_memory.h"
#include "collectives/nccl/launch_queue.h"
#include "collectives/nccl/nccl_library.h"

namespace muster::collectives {

class Communicator;
class Gpus;

struct HeldGpu {
  HeldGpu(Gpus& owner, const Cuda& library, int index)
      : all(owner), cuda(library), memory(library, index) {}

  Gpus& all;
  const Cuda& cuda;
  std::string bus_id;
  // Equal for two that NCCL would take for one GPU.
  std::string identity;
  Gpu nccl_stream;
  Gpu copy_stream;
  GpuMemory memory;
};

class Gpus {
 public:
  // The error is one sentence that says why a GPU cannot be had. NCCL may be
  // missing. `worker_id` is a place in the cluster.
  static absl::StatusOr<std::unique_ptr<Gpus>> Open(
      absl::Span<const int> indices, int worker_id);
  ~Gpus();

  const Cuda& cuda() const { return cuda_; }
  const absl::StatusOr<const Nccl*>& nccl() const { return nccl_; }
  HeldGpu& at(int index) { return held_.at(index); }
  LaunchQueue& queue() { return queue_; }

  // Aborts the communicator, and keeps all that its work uses until that has
  // stopped.
  void Retire(std::unique_ptr<Communicator> communicator);

  // Between these two, a launch may have work on its streams.
  void NoteLaunch() { ++launches_; }
  void NoteLaunchEnd() { --launches_; }
  // Frees what has been dropped, unless NCCL has work on any of the GPUs: with
  // peer access between them, freeing on one can wait for all.
  void Sweep();

  // Call the first at every turn, and the second about every 50 ms.
  void Advance();
  void Tick(absl::Time now);

  // Whether work is under way whose end will wake nobody.
  bool working() const { return launches_ > 0; }
  bool aborting() const { return !retired_.empty(); }

 private:
  Gpus(const Cuda& cuda, int worker_id);

  const Cuda& cuda_;
  const absl::StatusOr<const Nccl*> nccl_;
  LaunchQueue queue_;
  int launches_ = 0;
  std::map<int, HeldGpu> held_;
  std::list<std::unique_ptr<Communicator>> retired_;
};

}  // namespace muster::collectives
