// The buffers of a call whose tensors are on its replica's GPU. NCCL uses them
// where they are, and the CPU engine through pinned memory.
//
// The replica's events are polled and never waited for on a stream: one that a
// dead replica never reached would block that stream for good.

#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "collectives/nccl/gpu_space.h"
#include "collectives/nccl/gpus.h"
#include "server/session/client_buffers.h"

namespace muster::server {

class GpuBuffers final : public ClientBuffers {
 public:
  struct Arguments {
    collectives::GpuTensors tensors;
    std::vector<std::shared_ptr<CUevent_st>> events;
  };

  // `on_fault` hears once that the replica's part cannot go on. It must see to
  // it that the group breaks, but not from within that call.
  GpuBuffers(Origin origin, collectives::HeldGpu& gpu,
             const std::atomic<uint32_t>& abandoned, Arguments arguments,
             std::function<void(const absl::Status&)> on_fault);

  // The replica's answer to Planned, if it brought no output.
  void SetOutput(absl::StatusOr<collectives::GpuTensors> output);

  void Begin(const collectives::Outcome& outcome) override;
  PendingInput ReadInput(const collectives::Layout& input) override;
  collectives::Buffer Reserve(const collectives::Layout& output) override;
  void WriteOutput(const collectives::Layout& output,
                   const collectives::Bytes& bytes) override;
  std::shared_ptr<const collectives::GpuTensors> OnGpu() override;
  bool Backlogged() const override { return !IsReady(); }
  bool Stalled(absl::Time /*now*/) const override {
    return output_bytes_ && !IsReady();
  }
  void Finish() override;
  void Fail(const absl::Status& error) override;
  // It waits for NCCL's kernels, even in a hurry.
  bool Settle(absl::Time now, bool hurry) override;

 private:
  bool IsReady() const;
  void Note(const absl::Status& status) const;
  bool Copy(const std::vector<collectives::GpuCopy>& copies);
  void Tell();

  collectives::HeldGpu& gpu_;
  const std::atomic<uint32_t>& abandoned_;
  const std::function<void(const absl::Status&)> on_fault_;
  std::shared_ptr<collectives::GpuTensors> tensors_;
  std::optional<int64_t> output_bytes_;  // From Begin on.
  std::optional<absl::Time> patience_ends_;
  // Asking whether it is ready changes these two.
  mutable std::vector<std::shared_ptr<CUevent_st>> unfired_;
  mutable absl::Status error_;
};

}  // namespace muster::server
