#include "collectives/nccl/gpu_memory.h"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <csignal>
#include <map>

#include "collectives/base/mutex.h"
#include "collectives/base/status_macros.h"

namespace muster::collectives {

// Pinning is slow, so buffers are kept. Pipelines bound how many are ever in
// use.
struct GpuMemory::PinnedPool {
  Mutex mutex;
  std::multimap<uint64_t, std::byte*> free
      ABSL_GUARDED_BY(mutex);  // By size, a power of two.
};

GpuMemory::GpuMemory(const Cuda& cuda, int gpu)
    : cuda_(cuda), gpu_(gpu), pinned_(std::make_shared<PinnedPool>()) {}

absl::StatusOr<GpuMemory::Block> GpuMemory::Allocate(int64_t bytes) {
  MUSTER_ASSIGN_OR_RETURN(const Address base, cuda_.Allocate(gpu_, bytes));
  return Block(new Allocation{base, bytes}, [this](const Allocation* held) {
    garbage_.push_back(held->base);
    delete held;
  });
}

absl::StatusOr<GpuMemory::Block> GpuMemory::Scratch(int64_t bytes,
                                                    absl::Time now) {
  scratch_used_ = now;
  if (scratch_ != nullptr && scratch_->size >= bytes) return scratch_;
  scratch_.reset();
  constexpr int64_t kGrain = int64_t{2} << 20;
  absl::StatusOr<Block> larger =
      Allocate((bytes + kGrain - 1) / kGrain * kGrain);
  if (larger.ok()) scratch_ = *larger;
  return larger;
}

Buffer GpuMemory::Pinned(int64_t bytes) {
  const uint64_t size = std::bit_ceil<uint64_t>(std::max<int64_t>(bytes, 4096));
  const auto kept = [&] {
    const MutexLock lock(pinned_->mutex);
    return pinned_->free.extract(size);
  }();
  const absl::StatusOr<std::byte*> data =
      kept ? kept.mapped()
           : cuda_.AllocatePinned(gpu_, static_cast<int64_t>(size));
  if (!data.ok()) return Buffer::Allocate(bytes);
  const auto give_back = [pool = pinned_, size](std::byte* buffer) {
    const MutexLock lock(pool->mutex);
    pool->free.emplace(size, buffer);
  };
  return {*data, bytes, std::shared_ptr<std::byte>(*data, give_back)};
}

void GpuMemory::Tick(absl::Time now) {
  constexpr absl::Duration kScratchLife = absl::Seconds(10);
  if (now - scratch_used_ > kScratchLife) scratch_.reset();
  std::erase_if(held_for_processes_, [](const HeldForProcess& held) {
    // The signal 0 only asks whether the process exists.
    return kill(held.pid, 0) != 0 && errno == ESRCH;
  });
}

void GpuMemory::Sweep() {
  for (const Address base : std::exchange(garbage_, {})) cuda_.Free(gpu_, base);
}

}  // namespace muster::collectives
