// Serves a replica's requests that concern its GPU. It keeps the memory that it
// has lent the replica, and the replica's events, by the ids that the replica
// gave them, until that unshares them.
//
// A Session owns it, and only the event loop's thread may call it.

#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "collectives/agreement/descriptor.h"
#include "collectives/nccl/gpus.h"
#include "muster/v1/worker.pb.h"
#include "server/session/gpu_buffers.h"

namespace muster::server {

inline constexpr int kMaxGpuShares = 1 << 18;

class GpuShares {
 public:
  // A group that must be aborted, as the replica's part in a call has failed.
  struct Fault {
    uint64_t group = 0;
    absl::Status error;
  };

  // `pid` is the replica's as this process sees it, or 0. `abandoned` is the
  // flag in the replica's channel. All must outlive it.
  GpuShares(collectives::HeldGpu& gpu, int pid, SegmentTransfer& transfer,
            const std::atomic<uint32_t>& abandoned)
      : gpu_(gpu), pid_(pid), transfer_(transfer), abandoned_(abandoned) {}
  GpuShares(const GpuShares&) = delete;
  GpuShares& operator=(const GpuShares&) = delete;
  ~GpuShares();

  // For a ShareEvent, an Allocate or a Destination.
  void Handle(const v1::Request& request);
  void Unshare(uint64_t id);
  // For a call whose descriptor is valid and on_gpu. The error is its refusal.
  absl::StatusOr<std::shared_ptr<ClientBuffers>> MakeBuffers(
      ClientBuffers::Origin origin, const v1::Call& call,
      const collectives::Descriptor& descriptor);

  std::vector<Fault> TakeFaults() { return std::exchange(faults_, {}); }

 private:
  absl::Status CheckMayShare() const;
  absl::Status Share(const v1::ShareEvent& share);
  // Returns the handle.
  absl::StatusOr<std::string> Allocate(const v1::Allocate& allocate);
  void SendShared(uint64_t id, const absl::StatusOr<std::string>& handle);
  absl::StatusOr<GpuBuffers::Arguments> Locate(
      const v1::Call& call, const collectives::Descriptor& descriptor);
  absl::StatusOr<collectives::GpuTensors> Locate(
      const v1::Destination& destination);
  template <typename Pieces>
  absl::Status AddPieces(const Pieces& pieces, collectives::GpuSpace& space,
                         collectives::GpuTensors& tensors);

  collectives::HeldGpu& gpu_;
  const int pid_;
  SegmentTransfer& transfer_;
  const std::atomic<uint32_t>& abandoned_;
  absl::flat_hash_map<uint64_t, GpuBuffers*> calls_;  // Until they end.
  std::vector<Fault> faults_;
  absl::flat_hash_map<uint64_t, collectives::GpuMemory::Block> memory_;
  absl::flat_hash_map<uint64_t, std::shared_ptr<CUevent_st>> events_;
};

}  // namespace muster::server
