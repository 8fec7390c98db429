// What a replica shares with its daemon on their GPU: memory that the daemon
// has lent it, and events. Opening a handle is slow, so both are kept for later
// calls.
//
// The connection's lock guards it. No method waits for the GPU, and only
// TakeEvent for the daemon.

#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/session/connection.h"
#include "collectives/cuda/cuda_library.h"

namespace muster::client {

class GpuIpcCache {
 public:
  // How long to wait for DropIdleStaging.
  static constexpr std::chrono::milliseconds kUnmapPatience{250};

  // The daemon's memory, mapped here. Dropping the last holder waits for the
  // GPU, so do that without the lock.
  struct DaemonBuffer {
    uint64_t id = 0;
    collectives::Address base = 0;
    int64_t size = 0;
    int64_t offset = 0;  // Of a slot, within what the daemon lent.
  };
  struct Event {
    uint64_t id = 0;
    collectives::Cuda::Event event = nullptr;
  };
  // What one call borrows.
  struct CallResources {
    std::vector<std::shared_ptr<const DaemonBuffer>> staging;
    std::vector<Event> events;
  };

  GpuIpcCache(const collectives::Cuda& cuda, int gpu, Connection& connection)
      : cuda_(cuda), gpu_(gpu), connection_(connection) {}
  GpuIpcCache(const GpuIpcCache&) = delete;
  GpuIpcCache& operator=(const GpuIpcCache&) = delete;
  ~GpuIpcCache();

  // These two never change, and need no lock.
  const collectives::Cuda& cuda() const { return cuda_; }
  int gpu() const { return gpu_; }

  // Maps what an Allocate was answered with.
  absl::StatusOr<std::shared_ptr<const DaemonBuffer>> Borrow(
      uint64_t id, const std::string& handle, int64_t size);
  // The daemon buffer that holds all of the range, if one does.
  std::optional<DaemonBuffer> FindDaemonBuffer(collectives::Address address,
                                               int64_t size) const;

  // Unshares the daemon buffers that have been dropped.
  void ForgetClosedBuffers();
  void SendUnshare(uint64_t id);

  // Idle staging memory of at least `bytes`, or null.
  std::shared_ptr<const DaemonBuffer> TakeStaging(int64_t bytes);
  // Makes idle staging memory of a daemon buffer, in slots that fit `bytes`.
  void AddStaging(const std::shared_ptr<const DaemonBuffer>& buffer,
                  int64_t bytes);
  // Drops all that is idle and larger than `above` on another thread, which may
  // wait for the GPU for good.
  std::future<void> DropIdleStaging(int64_t above = 0);
  absl::StatusOr<Event> TakeEvent();
  // For what a kernel may yet write. It is never used again.
  void Retire(std::shared_ptr<const DaemonBuffer> staging) {
    retired_.push_back(std::move(staging));
  }
  // It is used again once its events have fired.
  void Return(CallResources resources) {
    returned_.push_back(std::move(resources));
  }

 private:
  struct Borrowed {
    DaemonBuffer buffer;
    // Set once it is no longer mapped.
    std::shared_ptr<const std::atomic<bool>> closed;
  };

  void Reclaim();

  const collectives::Cuda& cuda_;
  const int gpu_;
  Connection& connection_;

  std::map<collectives::Address, Borrowed> borrowed_;
  std::vector<CallResources> returned_;
  std::vector<std::shared_ptr<const DaemonBuffer>> retired_;
  std::multimap<int64_t, std::shared_ptr<const DaemonBuffer>> idle_staging_;
  std::vector<Event> idle_events_;
  std::vector<collectives::Cuda::Event> all_events_;
};

}  // namespace muster::client
