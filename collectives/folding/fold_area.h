// The memory through which the replicas of a group on one host fold a reduction
// among themselves. Each has a region, which it alone writes and all read.
//
// An area serves one group for one epoch, and any call that fails in it breaks
// that group. So a replica that was given up for frozen, and wakes, reads and
// writes only memory whose contents no longer count.

#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace muster::collectives {

class FoldArea {
 public:
  // Replicas may be of different releases. It rises with any change to this
  // layout or to ReplicaFold's turns.
  static constexpr int kVersion = 1;
  // Each reads every other's counters in every turn.
  static constexpr int kMostReplicas = 64;
  // How many turns a replica may have staged and not yet collected.
  static constexpr int kDepth = 2;

  // At the start of a region. They count turns since the area was made.
  struct Counters {
    std::atomic<int64_t> staged;
    std::atomic<int64_t> folded;
    // Changes after either of those, for a peer to sleep on.
    std::atomic<uint32_t> steps;
    // Whether its replica sleeps on a peer's `steps`.
    alignas(64) std::atomic<uint32_t> asleep;
  };

  // A turn has a part for each replica, and should stay in the cache.
  static constexpr int64_t PartBytes(int size) {
    return std::clamp<int64_t>(kTurnBytes / size / 4096 * 4096, 8192,
                               kMostPartBytes);
  }
  // Whole pages, of any size that Linux has.
  static constexpr int64_t RegionBytes(int size) {
    const int64_t bytes = kPartsOffset + kDepth * PartBytes(size) * size;
    return (bytes + kLargestPage - 1) / kLargestPage * kLargestPage;
  }
  static constexpr int64_t BytesFor(int size) {
    return size * RegionBytes(size);
  }

  // `memory` has BytesFor(size), which were zero when the area was made.
  FoldArea(std::byte* memory, int size)
      : memory_(memory),
        size_(size),
        part_bytes_(PartBytes(size)),
        region_bytes_(RegionBytes(size)) {}

  int size() const { return size_; }
  std::byte* RegionOf(int rank) const { return memory_ + rank * region_bytes_; }
  Counters& CountersOf(int rank) const {
    return *reinterpret_cast<Counters*>(RegionOf(rank));
  }
  // The input of `owner` that `folder` is to fold. If they are the same, it is
  // the result.
  std::byte* Part(int owner, int64_t turn, int folder) const {
    return RegionOf(owner) + kPartsOffset +
           (turn % kDepth * size_ + folder) * part_bytes_;
  }

 private:
  static constexpr int64_t kTurnBytes = int64_t{512} << 10;
  static constexpr int64_t kMostPartBytes = int64_t{128} << 10;
  static constexpr int64_t kPartsOffset = 4096;
  static constexpr int64_t kLargestPage = int64_t{64} << 10;

  std::byte* memory_;
  int size_;
  int64_t part_bytes_;
  int64_t region_bytes_;
};

}  // namespace muster::collectives
