// The memory that a daemon has on one GPU, and pinned host memory to copy
// through.
//
// Freeing waits for every kernel on the GPU, and an NCCL kernel whose peer is
// gone ends only when this very thread aborts it. So memory that has lost its
// last holder waits for Sweep.
//
// Only the daemon's thread may call it or drop a block. A pinned buffer may be
// dropped on any.

#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/base/bytes.h"
#include "collectives/cuda/cuda_library.h"

namespace muster::collectives {

class GpuMemory {
 public:
  struct Allocation {
    Address base = 0;
    int64_t size = 0;
  };
  using Block = std::shared_ptr<const Allocation>;

  GpuMemory(const Cuda& cuda, int gpu);
  GpuMemory(const GpuMemory&) = delete;
  GpuMemory& operator=(const GpuMemory&) = delete;

  absl::StatusOr<Block> Allocate(int64_t bytes);
  // For one launch at a time. It is kept for the next.
  absl::StatusOr<Block> Scratch(int64_t bytes, absl::Time now);
  // Ordinary memory, if no more can be pinned.
  Buffer Pinned(int64_t bytes);

  // Keeps a block until the process that has it mapped ends.
  void KeepUntilExit(Block block, int pid) {
    held_for_processes_.push_back({std::move(block), pid});
  }

  // Lets go of what has been idle, or whose process is gone.
  void Tick(absl::Time now);
  // Only while no NCCL work is on any GPU.
  void Sweep();

 private:
  struct HeldForProcess {
    Block block;
    int pid = 0;
  };
  struct PinnedPool;

  const Cuda& cuda_;
  const int gpu_;
  const std::shared_ptr<PinnedPool> pinned_;
  std::vector<Address> garbage_;  // It outlasts the blocks below.
  Block scratch_;
  absl::Time scratch_used_;
  std::vector<HeldForProcess> held_for_processes_;
};

}  // namespace muster::collectives
