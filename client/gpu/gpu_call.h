// A call whose tensors the daemon takes on the replica's GPU.
//
// It uses a tensor where it lies if that is contiguous and its memory has an
// IPC handle, or is the daemon's own. The others pass through staging memory
// that the daemon lends: inputs are copied there on their own streams, and
// outputs are copied out when the call is done. An event on each stream tells
// the daemon when it may begin.
//
// Its Call owns it. The methods that take the link need the Session's lock.

#ifndef MUSTER_CLIENT_GPU_GPU_CALL_H_
#define MUSTER_CLIENT_GPU_GPU_CALL_H_

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "client/gpu/gpu_ipc_cache.h"
#include "client/gpu/result_places.h"
#include "client/tensor_space.h"
#include "muster/v1/worker.pb.h"

namespace muster::client {

class GpuCall {
 public:
  // It takes the tensors as the caller gave them, for their streams.
  GpuCall(const collectives::Cuda& cuda, int gpu,
          absl::Span<const TensorView> inputs,
          absl::Span<const Tensor> outputs);

  // The steps of starting it, in order.

  // Finds each tensor's way, and returns the bytes of staging memory that
  // takes. `overwritten` lists the inputs that an output overlaps.
  int64_t PlanStaging(const GpuIpcCache& cache,
                      absl::Span<const TensorView> inputs,
                      absl::Span<const size_t> overwritten,
                      absl::Span<const Tensor> outputs);
  absl::Status TakeResources(
      GpuIpcCache& cache,
      std::shared_ptr<const GpuIpcCache::DaemonBuffer> staging);
  // It may wait for room on a stream, so call it without the lock.
  absl::Status Stage();
  void Describe(GpuIpcCache& cache, v1::Call& request) const;

  // For a call that brought no outputs: allocates them, and if they have any
  // bytes, tells the daemon where they are.
  absl::Status AddOutputs(const v1::Outcome& outcome,
                          TensorSpace<Tensor>& outputs);
  absl::Status Announce(GpuIpcCache& cache, uint64_t call,
                        absl::FunctionRef<void(v1::Request&)> send);

  // After success: copies outputs out of the staging memory.
  absl::Status Unstage() const;
  // After any end.
  void Release(GpuIpcCache& cache) {
    cache.Return(std::exchange(resources_, {}));
  }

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

  Piece Place(const GpuIpcCache& cache, const TensorView& view,
              bool must_stage);
  Tensor StagedCopyOf(const Piece& piece) const;
  void Describe(GpuIpcCache& cache, const Piece& piece,
                v1::GpuPiece& message) const;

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

#endif  // MUSTER_CLIENT_GPU_GPU_CALL_H_
