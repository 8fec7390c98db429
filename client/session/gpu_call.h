// A call whose tensors the daemon takes on the replica's GPU.
//
// The daemon uses only memory of its own. A contiguous tensor from Empty is
// used where it lies. The others pass through staging memory that the daemon
// lends: inputs are copied there on their own streams, and outputs are copied
// out when the call is done. An event on each stream tells the daemon when it
// may begin.
//
// To have the daemon map the program's memory would save those copies. But CUDA
// forbids freeing what another process has mapped, so each call would have to
// open and close a handle. That is reported to take about 2 ms, in which a GPU
// copies a gigabyte, and closing waits for every kernel of the daemon's.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "client/session/gpu_memory_client.h"
#include "client/session/tensor_route.h"

namespace muster::client {

class GpuCall final : public TensorRoute {
 public:
  // Takes the tensors that the daemon is to hear of, and borrows staging memory
  // for them. RESOURCE_EXHAUSTED means that the GPU has no room for that.
  static absl::StatusOr<std::unique_ptr<GpuCall>> Begin(
      GpuMemoryClient& client, absl::Span<const TensorView> inputs, bool reads,
      absl::Span<const Tensor> outputs, absl::Span<const size_t> overwritten);

  absl::Status Stage(const CallTensors& tensors) override;
  void Send(const CallTensors& tensors, int64_t inline_bytes,
            v1::Request& request) override;
  absl::Status AddOutputs(const v1::Outcome& outcome, uint64_t call,
                          CallTensors& tensors) override;
  absl::Status Complete(CallTensors& tensors) override;
  bool Abandon() override;
  void Release() override;

 private:
  // A tensor that has bytes. It is held until the call is destroyed, since
  // freeing it would wait for the GPU, and must not do so under the lock.
  struct Piece {
    TensorView view;
    // The daemon buffer that it lies in, or else none if it is staged.
    std::optional<uint64_t> buffer;
    int64_t offset = 0;  // In that, or in the staging memory.
  };

  GpuCall(GpuMemoryClient& client, absl::Span<const TensorView> inputs,
          absl::Span<const Tensor> outputs);

  // Finds each tensor's way, and adds up the staging memory that they take.
  void PlaceAll(absl::Span<const TensorView> inputs,
                absl::Span<const Tensor> outputs,
                absl::Span<const size_t> overwritten);
  Piece Place(const TensorView& view, bool must_stage);
  absl::Status EnqueueInputs();
  Tensor StagedCopyOf(const Piece& piece) const;
  void Describe(const Piece& piece, v1::GpuPiece& message) const;
  void AnnounceResults(uint64_t call,
                       absl::Span<const collectives::Region> regions);
  absl::Status EnqueueResults(Gpu stream);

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
  const GpuIpcCache::DaemonBuffer* staging_ = nullptr;  // Among those.
  // All results that muster allocates, and the staging memory that they come
  // through: one of the resources, or else a new buffer that is not mapped yet.
  Tensor results_;
  const GpuIpcCache::DaemonBuffer* result_staging_ = nullptr;
  std::optional<v1::Allocate> unmapped_;
};

}  // namespace muster::client
