#include "server/session/staging.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace muster::server {

Staging::Staging(std::shared_ptr<const proto::Mapping> channel)
    : channel_(std::move(channel)),
      base_(channel_->data() + proto::kStagingOffset) {}

std::optional<collectives::Buffer> Staging::Allocate(int64_t size) {
  const int shift = std::max(
      kLeastShift,
      static_cast<int>(std::bit_width(static_cast<uint64_t>(size - 1))));
  if (shift > kMostShift) return std::nullopt;
  std::byte* slot = nullptr;
  {
    const MutexLock lock(mutex_);
    if (!free_[shift].empty()) {
      slot = free_[shift].back();
      free_[shift].pop_back();
    } else if (used_ + (int64_t{1} << shift) <= proto::kStagingBytes) {
      slot = base_ + used_;
      used_ += int64_t{1} << shift;
    } else {
      return std::nullopt;
    }
  }
  const auto release = [self = shared_from_this(), shift](std::byte* freed) {
    const MutexLock lock(self->mutex_);
    self->free_[shift].push_back(freed);
  };
  return collectives::Buffer{slot, size,
                             std::shared_ptr<std::byte>(slot, release)};
}

std::optional<int64_t> Staging::OffsetOf(
    const collectives::Bytes& bytes) const {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(bytes.data()) -
                           reinterpret_cast<uintptr_t>(base_);
  if (bytes.pieces().size() != 1 || offset >= proto::kStagingBytes) {
    return std::nullopt;
  }
  return static_cast<int64_t>(offset);
}

}  // namespace muster::server
