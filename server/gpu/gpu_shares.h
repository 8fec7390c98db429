// The GPU memory and the events that one replica and its daemon share, by the
// ids that the replica gave them. Handles are opened once, and stay open until
// the replica unshares them and its calls are done with them.
//
// A Session owns it, and only the event loop's thread may call it.

#ifndef MUSTER_SERVER_GPU_GPU_SHARES_H_
#define MUSTER_SERVER_GPU_GPU_SHARES_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "collectives/descriptor.h"
#include "collectives/gpu/gpus.h"
#include "server/gpu/gpu_buffers.h"

namespace muster::v1 {
class Allocate;
class Call;
class Destination;
class ShareGpu;
}  // namespace muster::v1

namespace muster::server {

class GpuShares {
 public:
  GpuShares(collectives::HeldGpu& gpu, int pid) : gpu_(gpu), pid_(pid) {}
  GpuShares(const GpuShares&) = delete;
  GpuShares& operator=(const GpuShares&) = delete;
  ~GpuShares();

  collectives::HeldGpu& gpu() const { return gpu_; }
  size_t size() const { return memory_.size() + events_.size(); }

  void Share(const v1::ShareGpu& share);
  // Returns the handle.
  absl::StatusOr<std::string> Allocate(const v1::Allocate& allocate);
  void Unshare(uint64_t id);

  // The descriptor is valid.
  absl::StatusOr<GpuBuffers::Arguments> Locate(
      const v1::Call& call, const collectives::Descriptor& descriptor);
  absl::StatusOr<collectives::GpuTensors> Locate(
      const v1::Destination& destination);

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

  absl::StatusOr<collectives::GpuMemory::Block> FindMemory(uint64_t id);
  absl::StatusOr<std::shared_ptr<CUevent_st>> FindEvent(uint64_t id);
  template <typename Pieces>
  absl::Status AddPieces(const Pieces& pieces, collectives::GpuSpace& space,
                         collectives::GpuTensors& tensors);

  collectives::HeldGpu& gpu_;
  const int pid_;
  absl::flat_hash_map<uint64_t, Memory> memory_;
  absl::flat_hash_map<uint64_t, Event> events_;
};

}  // namespace muster::server

#endif  // MUSTER_SERVER_GPU_GPU_SHARES_H_
