#include "client/session/gpu_memory_client.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <utility>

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

void Warn(const std::string& device, const absl::Status& reason) {
  cluster::WriteToStderr(absl::StrCat(
      "muster: the tensors of ", device, " go through host memory",
      absl::IsResourceExhausted(reason)
          ? " whenever that GPU has no room to stage them: "
          : ", as this process cannot share that GPU with its daemon: ",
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
  if (connection.is_local()) Warn(joined.device(), gpu.status());
  return nullptr;
}

void GpuMemoryClient::WarnOfHostPath(const absl::Status& reason) {
  if (!warned_.exchange(true)) Warn(device_, reason);
}

v1::Allocate GpuMemoryClient::Request(int64_t bytes) {
  ReleaseUnused();
  v1::Allocate allocate;
  allocate.set_buffer(connection_.NewId());
  allocate.set_bytes(bytes);
  return allocate;
}

// Large buffers that are idle are all too small, and would pile up as calls
// grow.
v1::Allocate GpuMemoryClient::RequestStaging(int64_t bytes) {
  connection_.mutex.AssertHeld();
  std::erase_if(drops_, [](const std::future<void>& drop) {
    return drop.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  drops_.push_back(cache_.DropIdleStaging(/*above=*/kLeastStagingBytes));
  return Request(StagingSizeFor(bytes));
}

absl::StatusOr<GpuMemoryClient::Buffer> GpuMemoryClient::Map(
    const v1::Allocate& allocate) {
  connection_.mutex.AssertHeld();
  MUSTER_ASSIGN_OR_RETURN(const std::string handle,
                          connection_.AwaitShared(allocate.buffer()));
  return cache_.Borrow(allocate.buffer(), handle, allocate.bytes());
}

absl::StatusOr<GpuMemoryClient::Buffer> GpuMemoryClient::Borrow(
    const v1::Allocate& allocate) {
  v1::Request request;
  *request.mutable_allocate() = allocate;
  connection_.Send(request);
  return Map(allocate);
}

// IPC may not work though both see the GPU, as from another container, and that
// of events may fail where that of memory works. The first of each tells.
bool GpuMemoryClient::CanShare() {
  const MutexLock lock(connection_.mutex);
  if (can_share_ || !connection_.is_local()) return can_share_.value_or(false);
  const absl::StatusOr<GpuIpcCache::Event> event = cache_.TakeEvent();
  if (event.ok()) cache_.Return({.events = {*event}});
  const absl::StatusOr<Buffer> trial =
      event.ok() ? Borrow(Request(kLeastStagingBytes)) : event.status();
  if (trial.ok()) {
    cache_.AddStaging(*trial, kLeastStagingBytes / 16);
    can_share_ = true;
  } else if (connection_.error().ok()) {
    WarnOfHostPath(trial.status());
    if (!absl::IsResourceExhausted(trial.status())) can_share_ = false;
  }
  return can_share_.value_or(false);
}

absl::StatusOr<Tensor> GpuMemoryClient::Empty(const Shape& shape, DType dtype,
                                              int64_t bytes) {
  const bool shares = bytes > 0 && CanShare();
  if (const MutexLock lock(connection_.mutex); shares) {
    MUSTER_ASSIGN_OR_RETURN(const Buffer buffer, Borrow(Request(bytes)));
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

absl::StatusOr<GpuMemoryClient::Buffer> GpuMemoryClient::TakeStaging(
    int64_t bytes) {
  connection_.mutex.AssertHeld();
  if (Buffer idle = cache_.TakeStaging(bytes)) return idle;
  absl::StatusOr<Buffer> buffer = Borrow(RequestStaging(bytes));
  if (absl::IsResourceExhausted(buffer.status())) {
    DropIdleStaging();
    buffer = Borrow(RequestStaging(bytes));
  }
  if (!buffer.ok()) return buffer;
  cache_.AddStaging(*buffer, bytes);
  return cache_.TakeStaging(bytes);
}

void GpuMemoryClient::DropIdleStaging() {
  connection_.mutex.AssertHeld();
  drops_.push_back(cache_.DropIdleStaging());
  const std::vector<std::future<void>> drops = std::exchange(drops_, {});
  const auto limit =
      std::chrono::steady_clock::now() + GpuIpcCache::kUnmapPatience;
  {
    const MutexUnlock unlock(connection_.mutex);
    for (const std::future<void>& drop : drops) drop.wait_until(limit);
  }
  ReleaseUnused();
}

}  // namespace muster::client
