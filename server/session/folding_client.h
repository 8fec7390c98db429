// The daemon's side of a client that can fold reductions with the other
// replicas of its group, through an area that the daemon makes for them.
//
// A Session owns it, and only the event loop's thread may call it.

#pragma once

#include <cstdint>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/engine/call_buffers.h"
#include "muster/v1/worker.pb.h"
#include "server/loop/event_loop.h"
#include "server/session/segment_transfer.h"

namespace muster::server {

class FoldingClient {
 public:
  // `socket` is the client's. All three must outlive it.
  FoldingClient(const EventLoop& loop, SegmentTransfer& transfer, int socket)
      : loop_(loop), transfer_(transfer), socket_(socket) {}

  // The client may never map it.
  void Offer(uint64_t area, int memfd, int size, int rank);
  void TakeBack(uint64_t area);
  bool HasMapped(uint64_t area) const { return mapped_.contains(area); }

  void Start(uint64_t call, uint64_t area,
             absl::Span<const collectives::Reduction> reductions);
  bool IsFolding(uint64_t call) const { return folding_.contains(call); }
  // Whether it has calls to fold, and has said nothing for a while.
  bool Stalled(absl::Time now) const;

  void OnMapped(const v1::AreaMapped& mapped);
  void OnFolding(const v1::Folding& folding);

 private:
  const EventLoop& loop_;
  SegmentTransfer& transfer_;
  const int socket_;
  absl::flat_hash_set<uint64_t> offered_;
  absl::flat_hash_set<uint64_t> mapped_;
  absl::flat_hash_map<uint64_t, uint64_t> folding_;  // Each call's area.
  absl::Time heard_;
};

// As CallBuffers::OfferArea, for a call whose buffers are all HostBuffers.
std::unique_ptr<collectives::Folders> OfferAreaFor(
    const collectives::Call& call);

}  // namespace muster::server
