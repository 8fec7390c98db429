#include "client/gpu/gpu_link.h"

#include <algorithm>
#include <bit>
#include <thread>

#include "muster/v1/worker.pb.h"

namespace muster::client {

using collectives::Address;

namespace {

template <typename Loans>
std::future<void> DropElsewhere(Loans loans) {
  std::promise<void> dropped;
  std::future<void> future = dropped.get_future();
  if (loans.empty()) {
    dropped.set_value();
    return future;
  }
  std::thread([loans = std::move(loans),
               dropped = std::move(dropped)]() mutable {
    loans.clear();
    dropped.set_value();
  }).detach();
  return future;
}

}  // namespace

GpuLink::~GpuLink() {
  for (Kit& kit : returned_) {
    if (kit.staging != nullptr)
      idle_staging_.emplace(0, std::move(kit.staging));
  }
  DropElsewhere(std::move(idle_staging_)).wait_for(kUnmapPatience);
  for (collectives::Cuda::Event event : all_events_)
    cuda_.DestroyEvent(gpu_, event);
}

absl::StatusOr<std::shared_ptr<const GpuLink::Loan>> GpuLink::Borrow(
    uint64_t id, const std::string& handle, int64_t size) {
  const absl::StatusOr<Address> base = cuda_.OpenMemory(gpu_, handle);
  if (!base.ok()) {
    SendUnshare(id);
    return base.status();
  }
  ForgetClosedLoans();
  const Loan loan = {id, *base, size};
  const auto closed = std::make_shared<std::atomic<bool>>(false);
  // An entry at this address is of a loan that another thread has just closed.
  if (const auto stale = borrowed_.extract(loan.base))
    SendUnshare(stale.mapped().loan.id);
  borrowed_[loan.base] = {loan, closed};
  return std::shared_ptr<const Loan>(
      new Loan(loan), [&cuda = cuda_, gpu = gpu_, closed](const Loan* dropped) {
        cuda.CloseMemory(gpu, dropped->base);
        *closed = true;
        delete dropped;
      });
}

std::optional<GpuLink::Loan> GpuLink::FindLoan(Address address,
                                               int64_t size) const {
  auto entry = borrowed_.upper_bound(address);
  if (entry == borrowed_.begin()) return std::nullopt;
  const auto& [loan, closed] = (--entry)->second;
  if (*closed || address + size > loan.base + loan.size) return std::nullopt;
  return loan;
}

std::optional<GpuLink::Export> GpuLink::TryExport(Address address,
                                                  int64_t size) const {
  const auto allocation = cuda_.AllocationOf(gpu_, address);
  if (!allocation.ok() || address + size > allocation->base + allocation->size)
    return std::nullopt;
  absl::StatusOr<std::string> handle =
      cuda_.ExportMemory(gpu_, allocation->base);
  if (!handle.ok()) return std::nullopt;
  return Export{*allocation, *std::move(handle)};
}

uint64_t GpuLink::Share(const Export& memory, absl::Time now) {
  const auto& [base, size] = memory.allocation;
  if (const auto known = shared_.find(base);
      known != shared_.end() && known->second.memory.handle == memory.handle) {
    known->second.used = now;
    return known->second.id;
  }
  Unshare(memory);
  v1::Request request;
  request.mutable_share_gpu()->set_id(++ids_);
  request.mutable_share_gpu()->set_memory_handle(memory.handle);
  send_(request);
  shared_[base] = {ids_, memory, now};
  return ids_;
}

// Whatever else overlaps it has been freed.
void GpuLink::Unshare(const Export& memory) {
  const auto& [base, size] = memory.allocation;
  for (auto next = shared_.lower_bound(base + size); next != shared_.begin();) {
    const auto entry = std::prev(next);
    if (entry->first + entry->second.memory.allocation.size <= base) break;
    SendUnshare(entry->second.id);
    shared_.erase(entry);
  }
}

void GpuLink::Tidy(absl::Time now) {
  // The program may have freed it, and gets the memory back only after this.
  constexpr absl::Duration kExportLife = absl::Seconds(5);
  std::erase_if(shared_, [&](const auto& entry) {
    if (now - entry.second.used < kExportLife) return false;
    SendUnshare(entry.second.id);
    return true;
  });
  ForgetClosedLoans();
}

void GpuLink::ForgetClosedLoans() {
  std::erase_if(borrowed_, [this](const auto& entry) {
    if (!*entry.second.closed) return false;
    SendUnshare(entry.second.loan.id);
    return true;
  });
}

// A call that failed early may have left copies on the program's streams.
void GpuLink::Reclaim() {
  const auto has_fired = [this](const Event& event) {
    return cuda_.HasFired(gpu_, event.event).value_or(false);
  };
  std::erase_if(returned_, [&](const Kit& kit) {
    if (!std::all_of(kit.events.begin(), kit.events.end(), has_fired))
      return false;
    idle_events_.insert(idle_events_.end(), kit.events.begin(),
                        kit.events.end());
    if (kit.staging != nullptr)
      idle_staging_.emplace(kit.staging->size, kit.staging);
    return true;
  });
}

std::shared_ptr<const GpuLink::Loan> GpuLink::TakeStaging(int64_t bytes) {
  Reclaim();
  const auto fitting = idle_staging_.lower_bound(bytes);
  if (fitting == idle_staging_.end()) return nullptr;
  return std::move(idle_staging_.extract(fitting).mapped());
}

void GpuLink::AddStaging(const std::shared_ptr<const Loan>& loan,
                         int64_t bytes) {
  constexpr int64_t kLeastSlotBytes = 16384;
  const int64_t size = std::min<int64_t>(
      loan->size, std::bit_ceil<uint64_t>(std::max(bytes, kLeastSlotBytes)));
  for (int64_t offset = 0; offset + size <= loan->size; offset += size) {
    const auto slot =
        std::make_shared<std::pair<Loan, std::shared_ptr<const Loan>>>(
            Loan{loan->id, loan->base + offset, size, offset}, loan);
    idle_staging_.emplace(size,
                          std::shared_ptr<const Loan>(slot, &slot->first));
  }
}

std::future<void> GpuLink::DropIdleStaging() {
  Reclaim();
  return DropElsewhere(std::exchange(idle_staging_, {}));
}

absl::StatusOr<GpuLink::Event> GpuLink::TakeEvent() {
  Reclaim();
  if (!idle_events_.empty()) {
    const Event idle = idle_events_.back();
    idle_events_.pop_back();
    return idle;
  }
  const absl::StatusOr<collectives::Cuda::Event> event =
      cuda_.CreateEvent(gpu_);
  if (!event.ok()) return event.status();
  all_events_.push_back(*event);
  const absl::StatusOr<std::string> handle = cuda_.ExportEvent(gpu_, *event);
  if (!handle.ok()) return handle.status();
  v1::Request request;
  request.mutable_share_gpu()->set_id(++ids_);
  request.mutable_share_gpu()->set_event_handle(*handle);
  send_(request);
  return Event{ids_, *event};
}

void GpuLink::SendUnshare(uint64_t id) {
  v1::Request request;
  request.mutable_unshare()->set_buffer(id);
  send_(request);
}

}  // namespace muster::client
