// A call whose tensors the daemon takes on the replica's GPU.
//
// It uses a tensor where it lies if that is contiguous and its memory has an
// IPC handle, or is the daemon's own. The others pass through staging memory
// that the daemon lends: inputs are copied there on their own streams, and
// outputs are copied out when the call is done. An event on each stream tells
// the daemon when it may begin.

#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "client/session/gpu_memory_client.h"
#include "client/session/tensor_route.h"

namespace muster::client {

class GpuCall final : public TensorRoute {
 public:
  // It takes the tensors as the caller gave them, for their streams.
  GpuCall(GpuMemoryClient& client, absl::Span<const TensorView> inputs,
          absl::Span<const Tensor> outputs);

  absl::Status Stage(const CallTensors& tensors) override;
  void Send(const CallTensors& tensors, int64_t inline_bytes,
            v1::Request& request) override;
  absl::Status AddOutputs(const v1::Outcome& outcome, uint64_t call,
                          CallTensors& tensors) override;
  absl::Status Complete(CallTensors& tensors) override;
  void Release() override { cache_.Return(std::exchange(resources_, {})); }

 private:
  // A tensor that has bytes. It is held until the call is destroyed, since
  // freeing it would wait for the GPU, and must not do so under the lock.
  struct Piece {
    bool staged() const { return !buffer && !exported; }

    TensorView view;
    std::optional<uint64_t> buffer;
    std::optional<GpuIpcCache::Export> exported;
    int64_t offset = 0;  // In either, or in the staging memory.
  };

  // Finds each tensor's way, and adds up the staging memory that they take.
  void PlaceAll(const CallTensors& tensors);
  Piece Place(const TensorView& view, bool must_stage);
  absl::Status TakeResources();
  absl::Status EnqueueInputs();
  Tensor StagedCopyOf(const Piece& piece) const;
  void Describe(const Piece& piece, v1::GpuPiece& message);
  absl::Status AnnounceResults(uint64_t call);

  GpuMemoryClient& client_;
  GpuIpcCache& cache_;
  const collectives::Cuda& cuda_;
  const int gpu_;
  const ResultPlaces places_;
  std::vector<Gpu> streams_;
  std::vector<Piece> inputs_;
  std::vector<Piece> outputs_;
  int64_t staging_bytes_ = 0;
  GpuIpcCache::CallResources resources_;
  // All results that muster allocates, and where in that each lies.
  Tensor results_;
  std::vector<collectives::Region> result_regions_;
};

}  // namespace muster::client
