// The part of a client's channel through which its ordinary memory passes, a
// segment at a time. The daemon hands out the slots, most recently used first,
// so few pages are ever touched and those stay in the cache.
//
// A slot is free again when its last Bytes goes, which may be on any thread.

#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "collectives/base/bytes.h"
#include "collectives/base/mutex.h"
#include "proto/shm/local_channel.h"

namespace muster::server {

class Staging : public std::enable_shared_from_this<Staging> {
 public:
  // `channel` maps all of proto::kChannelBytes.
  explicit Staging(std::shared_ptr<const proto::Mapping> channel);

  // Returns nothing if the area is full.
  std::optional<collectives::Buffer> Allocate(int64_t size);

  // Where in the area the bytes are, if they are in it and in one piece.
  std::optional<int64_t> OffsetOf(const collectives::Bytes& bytes) const;

 private:
  // Slots come in powers of two.
  static constexpr int kLeastShift = 12;
  static constexpr int kMostShift = 21;

  const std::shared_ptr<const proto::Mapping> channel_;
  std::byte* const base_;

  Mutex mutex_;
  int64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
  std::array<std::vector<std::byte*>, kMostShift + 1> free_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace muster::server
