#include "client/session/gpu_ipc_cache.h"

#include <algorithm>
#include <bit>
#include <thread>

#include "collectives/base/status_macros.h"

namespace muster::client {

using collectives::Address;

namespace {

std::future<void> DropElsewhere(
    std::vector<std::shared_ptr<const GpuIpcCache::DaemonBuffer>> buffers) {
  std::promise<void> dropped;
  std::future<void> future = dropped.get_future();
  if (buffers.empty()) {
    dropped.set_value();
    return future;
  }
  std::thread([buffers = std::move(buffers),
               dropped = std::move(dropped)]() mutable {
    buffers.clear();
    dropped.set_value();
  }).detach();
  return future;
}

}  // namespace

GpuIpcCache::~GpuIpcCache() {
  for (CallResources& resources : returned_) {
    for (auto& staging : resources.staging) Retire(std::move(staging));
  }
  for (auto& [size, staging] : idle_staging_) Retire(std::move(staging));
  DropElsewhere(std::move(retired_)).wait_for(kUnmapPatience);
  for (collectives::Cuda::Event event : all_events_)
    cuda_.DestroyEvent(gpu_, event);
}

absl::StatusOr<std::shared_ptr<const GpuIpcCache::DaemonBuffer>>
GpuIpcCache::Borrow(uint64_t id, const std::string& handle, int64_t size) {
  const absl::StatusOr<Address> base = cuda_.OpenMemory(gpu_, handle);
  if (!base.ok()) {
    SendUnshare(id);
    return base.status();
  }
  ForgetClosedBuffers();
  const DaemonBuffer buffer = {id, *base, size};
  const auto closed = std::make_shared<std::atomic<bool>>(false);
  // An entry at this address is of a daemon buffer that another thread has just
  // closed.
  if (const auto stale = borrowed_.extract(buffer.base))
    SendUnshare(stale.mapped().buffer.id);
  borrowed_[buffer.base] = {buffer, closed};
  return std::shared_ptr<const DaemonBuffer>(
      new DaemonBuffer(buffer),
      [&cuda = cuda_, gpu = gpu_, closed](const DaemonBuffer* dropped) {
        cuda.CloseMemory(gpu, dropped->base);
        *closed = true;
        delete dropped;
      });
}

std::optional<GpuIpcCache::DaemonBuffer> GpuIpcCache::FindDaemonBuffer(
    Address address, int64_t size) const {
  auto entry = borrowed_.upper_bound(address);
  if (entry == borrowed_.begin()) return std::nullopt;
  const auto& [buffer, closed] = (--entry)->second;
  if (*closed || address + size > buffer.base + buffer.size)
    return std::nullopt;
  return buffer;
}

void GpuIpcCache::ForgetClosedBuffers() {
  std::erase_if(borrowed_, [this](const auto& entry) {
    if (!*entry.second.closed) return false;
    SendUnshare(entry.second.buffer.id);
    return true;
  });
}

// A call that failed early may have left copies on the program's streams.
void GpuIpcCache::Reclaim() {
  const auto has_fired = [this](const Event& event) {
    return cuda_.HasFired(gpu_, event.event).value_or(false);
  };
  std::erase_if(returned_, [&](const CallResources& resources) {
    if (!std::all_of(resources.events.begin(), resources.events.end(),
                     has_fired))
      return false;
    idle_events_.insert(idle_events_.end(), resources.events.begin(),
                        resources.events.end());
    for (const auto& staging : resources.staging)
      idle_staging_.emplace(staging->size, staging);
    return true;
  });
}

std::shared_ptr<const GpuIpcCache::DaemonBuffer> GpuIpcCache::TakeStaging(
    int64_t bytes) {
  Reclaim();
  const auto fitting = idle_staging_.lower_bound(bytes);
  if (fitting == idle_staging_.end()) return nullptr;
  return std::move(idle_staging_.extract(fitting).mapped());
}

void GpuIpcCache::AddStaging(const std::shared_ptr<const DaemonBuffer>& buffer,
                             int64_t bytes) {
  constexpr int64_t kLeastSlotBytes = 16384;
  const int64_t size = std::min<int64_t>(
      buffer->size, std::bit_ceil<uint64_t>(std::max(bytes, kLeastSlotBytes)));
  for (int64_t offset = 0; offset + size <= buffer->size; offset += size) {
    const auto slot = std::make_shared<
        std::pair<DaemonBuffer, std::shared_ptr<const DaemonBuffer>>>(
        DaemonBuffer{buffer->id, buffer->base + offset, size, offset}, buffer);
    idle_staging_.emplace(
        size, std::shared_ptr<const DaemonBuffer>(slot, &slot->first));
  }
}

std::future<void> GpuIpcCache::DropIdleStaging(int64_t above) {
  Reclaim();
  std::vector<std::shared_ptr<const DaemonBuffer>> dropped;
  for (auto next = idle_staging_.upper_bound(above);
       next != idle_staging_.end();)
    dropped.push_back(std::move(idle_staging_.extract(next++).mapped()));
  return DropElsewhere(std::move(dropped));
}

absl::StatusOr<GpuIpcCache::Event> GpuIpcCache::TakeEvent() {
  Reclaim();
  if (!idle_events_.empty()) {
    const Event idle = idle_events_.back();
    idle_events_.pop_back();
    return idle;
  }
  MUSTER_ASSIGN_OR_RETURN(const collectives::Cuda::Event event,
                          cuda_.CreateEvent(gpu_));
  all_events_.push_back(event);
  MUSTER_ASSIGN_OR_RETURN(const std::string handle,
                          cuda_.ExportEvent(gpu_, event));
  connection_.mutex.AssertHeld();
  const uint64_t id = connection_.NewId();
  v1::Request request;
  request.mutable_share_event()->set_id(id);
  request.mutable_share_event()->set_handle(handle);
  connection_.Send(request);
  MUSTER_RETURN_IF_ERROR(connection_.AwaitShared(id).status());
  return Event{id, event};
}

void GpuIpcCache::SendUnshare(uint64_t id) {
  connection_.mutex.AssertHeld();
  v1::Request request;
  request.mutable_unshare()->set_buffer(id);
  connection_.Send(request);
}

}  // namespace muster::client
