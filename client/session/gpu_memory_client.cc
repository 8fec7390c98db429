#include "client/session/gpu_memory_client.h"

#include <algorithm>
#include <bit>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "cluster/host/stderr_writer.h"
#include "collectives/base/status_macros.h"

namespace muster::client {
namespace {

constexpr int64_t kLeastStagingBytes = int64_t{2} << 20;

// With room for somewhat larger calls.
int64_t StagingSizeFor(int64_t bytes) {
  const auto grain =
      std::max(kLeastStagingBytes,
               static_cast<int64_t>(std::bit_floor<uint64_t>(bytes) / 4));
  return (bytes + grain - 1) / grain * grain;
}

void WarnOfHostPath(const std::string& device, const absl::Status& reason) {
  cluster::WriteToStderr(
      absl::StrCat("muster: the tensors of ", device,
                   " go through host memory, as this process cannot "
                   "share that GPU with its daemon: ",
                   reason.message(), "\n"));
}

}  // namespace

std::unique_ptr<GpuMemoryClient> GpuMemoryClient::Open(
    Connection& connection, const v1::Joined& joined) {
  connection.mutex.AssertHeld();
  const absl::StatusOr<const collectives::Cuda*> cuda = collectives::LoadCuda();
  const absl::StatusOr<int> gpu =
      cuda.ok() ? (*cuda)->FindGpu(joined.gpu_bus_id()) : cuda.status();
  if (gpu.ok())
    return absl::WrapUnique(
        new GpuMemoryClient(connection, joined.device(), **cuda, *gpu));
  if (connection.is_local()) WarnOfHostPath(joined.device(), gpu.status());
  return nullptr;
}

absl::StatusOr<GpuMemoryClient::Buffer> GpuMemoryClient::Borrow(int64_t bytes) {
  ReleaseUnused();
  const uint64_t id = connection_.NewId();
  v1::Request request;
  request.mutable_allocate()->set_buffer(id);
  request.mutable_allocate()->set_bytes(bytes);
  connection_.Send(request);
  MUSTER_ASSIGN_OR_RETURN(const std::string handle,
                          connection_.AwaitShared(id));
  return cache_.Borrow(id, handle, bytes);
}

// IPC may not work though both see the GPU, as from another container. The
// first staging memory tells.
bool GpuMemoryClient::CanShare() {
  const MutexLock lock(connection_.mutex);
  if (can_share_ || !connection_.is_local()) return can_share_.value_or(false);
  const absl::StatusOr<Buffer> trial = Borrow(kLeastStagingBytes);
  if (trial.ok()) {
    cache_.AddStaging(*trial, kLeastStagingBytes / 16);
    can_share_ = true;
  } else if (absl::IsInternal(trial.status()) && !can_share_) {
    WarnOfHostPath(device_, trial.status());
    can_share_ = false;
  }
  return can_share_.value_or(false);
}

absl::StatusOr<Tensor> GpuMemoryClient::Empty(const Shape& shape, DType dtype,
                                              int64_t bytes) {
  const bool shares = bytes > 0 && CanShare();
  if (const MutexLock lock(connection_.mutex); shares) {
    MUSTER_ASSIGN_OR_RETURN(const Buffer buffer, Borrow(bytes));
    return Tensor(collectives::PointerTo(buffer->base), dtype, shape, {},
                  buffer)
        .On(Gpu{gpu()});
  } else if (!connection_.error().ok()) {
    return connection_.error();
  }
  absl::StatusOr<Tensor> own = Tensor::Empty(shape, dtype, Gpu{gpu()});
  if (!own.ok() || bytes == 0) return own;
  MUSTER_ASSIGN_OR_RETURN(const Gpu stream, cuda().CopyStream(gpu()));
  absl::Status status =
      cuda().Zero(collectives::AddressOf(own->data()), bytes, stream);
  status.Update(cuda().Synchronize(stream));
  if (!status.ok()) return status;
  return own;
}

void GpuMemoryClient::ReleaseUnused() { cache_.Tidy(cluster::MonotonicNow()); }

absl::StatusOr<GpuMemoryClient::Buffer> GpuMemoryClient::TakeStaging(
    int64_t bytes) {
  connection_.mutex.AssertHeld();
  if (bytes == 0) return nullptr;
  if (Buffer idle = cache_.TakeStaging(bytes)) return idle;
  absl::StatusOr<Buffer> buffer = Borrow(StagingSizeFor(bytes));
  if (absl::IsResourceExhausted(buffer.status())) {
    DropIdleStaging();  // All of it is too small.
    buffer = Borrow(StagingSizeFor(bytes));
  }
  if (!buffer.ok()) return buffer;
  cache_.AddStaging(*buffer, bytes);
  return cache_.TakeStaging(bytes);
}

void GpuMemoryClient::DropIdleStaging() {
  connection_.mutex.AssertHeld();
  const std::future<void> dropped = cache_.DropIdleStaging();
  {
    const MutexUnlock unlock(connection_.mutex);
    dropped.wait_for(GpuIpcCache::kUnmapPatience);
  }
  ReleaseUnused();
}

}  // namespace muster::client
