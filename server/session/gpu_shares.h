// Serves a replica's requests that concern its GPU. It keeps the memory and the
// events that the two share, by the ids that the replica gave them. Handles are
// opened once, and stay open until the replica unshares them and its calls are
// done with them.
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

  // `abandoned` is the flag in the replica's channel. All must outlive it.
  GpuShares(collectives::HeldGpu& gpu, int pid, SegmentTransfer& transfer,
            const std::atomic<uint32_t>& abandoned)
      : gpu_(gpu), pid_(pid), transfer_(transfer), abandoned_(abandoned) {}
  GpuShares(const GpuShares&) = delete;
  GpuShares& operator=(const GpuShares&) = delete;
  ~GpuShares();

  // For a ShareGpu, an Allocate or a Destination.
  void Handle(const v1::Request& request);
  void Unshare(uint64_t id);
  // For a call whose descriptor is valid and on_gpu. The error is its refusal.
  absl::StatusOr<std::shared_ptr<ClientBuffers>> MakeBuffers(
      ClientBuffers::Origin origin, const v1::Call& call,
      const collectives::Descriptor& descriptor);

  std::vector<Fault> TakeFaults() { return std::exchange(faults_, {}); }

 private:
  // A handle is opened by the first call that can.
  struct Memory {
    std::string handle;  // None for the daemon's own.
    collectives::GpuMemory::Block block;
  };
  struct Event {
    std::string handle;
    std::shared_ptr<CUevent_st> opened;
  };

  bool has_room() const {
    return memory_.size() + events_.size() < kMaxGpuShares;
  }
  void Share(const v1::ShareGpu& share);
  // Returns the handle.
  absl::StatusOr<std::string> Allocate(const v1::Allocate& allocate);
  absl::StatusOr<GpuBuffers::Arguments> Locate(
      const v1::Call& call, const collectives::Descriptor& descriptor);
  absl::StatusOr<collectives::GpuTensors> Locate(
      const v1::Destination& destination);
  absl::StatusOr<collectives::GpuMemory::Block> FindMemory(uint64_t id);
  absl::StatusOr<std::shared_ptr<CUevent_st>> FindEvent(uint64_t id);
  template <typename Pieces>
  absl::Status AddPieces(const Pieces& pieces, collectives::GpuSpace& space,
                         collectives::GpuTensors& tensors);

  collectives::HeldGpu& gpu_;
  const int pid_;
  SegmentTransfer& transfer_;
  const std::atomic<uint32_t>& abandoned_;
  absl::flat_hash_map<uint64_t, GpuBuffers*> calls_;  // Until they end.
  std::vector<Fault> faults_;
  absl::flat_hash_map<uint64_t, Memory> memory_;
  absl::flat_hash_map<uint64_t, Event> events_;
};

}  // namespace muster::server
