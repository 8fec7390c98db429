// A replica's GPU as it shares that with its daemon: it finds out whether CUDA
// IPC works between them, and borrows the daemon's memory.
//
// A Session owns it, if the replica's device is a GPU that its process can see.

#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/session/connection.h"
#include "client/session/gpu_ipc_cache.h"
#include "muster/tensor.h"

namespace muster::client {

class GpuMemoryClient {
 public:
  using Buffer = std::shared_ptr<const GpuIpcCache::DaemonBuffer>;

  // Null if the process cannot see the GPU that `joined` names. Needs the lock.
  static std::unique_ptr<GpuMemoryClient> Open(Connection& connection,
                                               const v1::Joined& joined);

  // These never change, and need no lock.
  Connection& connection() const { return connection_; }
  const collectives::Cuda& cuda() const { return cache_.cuda(); }
  int gpu() const { return cache_.gpu(); }

  // These two take the lock themselves. The first is as Group::Empty.
  absl::StatusOr<Tensor> Empty(const Shape& shape, DType dtype, int64_t bytes);
  bool CanShare();

  // Tells the user why tensors go through the host, the first time.
  void WarnOfHostPath(const absl::Status& reason);

  // These need the lock, and the last three release it to wait.
  GpuIpcCache& cache() { return cache_; }
  void ReleaseUnused() { cache_.ForgetClosedBuffers(); }
  // For a call that has found no idle staging memory of that size.
  v1::Allocate RequestStaging(int64_t bytes);
  // Maps what a request that has been sent is answered with.
  absl::StatusOr<Buffer> Map(const v1::Allocate& allocate);
  absl::StatusOr<Buffer> TakeStaging(int64_t bytes);
  void DropIdleStaging();

 private:
  GpuMemoryClient(Connection& connection, std::string device,
                  const collectives::Cuda& cuda, int gpu)
      : connection_(connection),
        device_(std::move(device)),
        cache_(cuda, gpu, connection) {}

  v1::Allocate Request(int64_t bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(connection_.mutex);
  absl::StatusOr<Buffer> Borrow(const v1::Allocate& allocate)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(connection_.mutex);

  Connection& connection_;
  const std::string device_;
  GpuIpcCache cache_;
  std::atomic<bool> warned_ = false;
  // Of staging memory that other threads may still be unmapping.
  std::vector<std::future<void>> drops_ ABSL_GUARDED_BY(connection_.mutex);
  // Whether CUDA IPC works, once that is known.
  std::optional<bool> can_share_ ABSL_GUARDED_BY(connection_.mutex);
};

}  // namespace muster::client
