#include "server/session/gpu_buffers.h"

#include <utility>

#include "server/loop/log.h"

namespace muster::server {

GpuBuffers::GpuBuffers(Origin origin, collectives::HeldGpu& gpu,
                       const std::atomic<uint32_t>& abandoned,
                       Arguments arguments,
                       std::function<void(const absl::Status&)> on_fault)
    : ClientBuffers(std::move(origin)),
      gpu_(gpu),
      abandoned_(abandoned),
      on_fault_(std::move(on_fault)),
      tensors_(std::make_shared<collectives::GpuTensors>(
          std::move(arguments.tensors))),
      unfired_(std::move(arguments.events)) {}

void GpuBuffers::Begin(const collectives::Outcome& outcome) {
  output_bytes_ = collectives::BytesOf(outcome.outputs);
  SendPlanned(outcome);
}

void GpuBuffers::SetOutput(absl::StatusOr<collectives::GpuTensors> output) {
  if (!error_.ok() || told()) return;
  if (!output.ok()) return Note(output.status());
  if (tensors_->output.size() != 0 || output->output.size() != output_bytes_) {
    return Note(
        absl::InvalidArgumentError("its Destination is not what was planned"));
  }
  tensors_->output = std::move(output->output);
  for (auto& owner : output->owners)
    tensors_->owners.push_back(std::move(owner));
}

bool GpuBuffers::IsReady() const {
  while (error_.ok() && !unfired_.empty()) {
    const absl::StatusOr<bool> fired =
        gpu_.cuda.HasFired(gpu_.copy_stream.index, unfired_.back().get());
    Note(fired.status());
    if (!fired.value_or(false)) return false;
    unfired_.pop_back();
  }
  return error_.ok() && abandoned_ == 0 &&
         tensors_->output.size() == output_bytes_;
}

void GpuBuffers::Note(const absl::Status& status) const {
  if (status.ok() || !error_.ok()) return;
  error_ = status;
  on_fault_(status);
}

// A segment takes microseconds, and nothing else is ever on this stream.
bool GpuBuffers::Copy(const std::vector<collectives::GpuCopy>& copies) {
  if (abandoned_ != 0) Note(absl::CancelledError("it has given the daemon up"));
  if (!error_.ok()) return false;
  Note(EnqueueAll(gpu_.cuda, copies, gpu_.copy_stream));
  Note(gpu_.cuda.Synchronize(gpu_.copy_stream));
  return error_.ok();
}

collectives::CallBuffers::PendingInput GpuBuffers::ReadInput(
    const collectives::Layout& input) {
  collectives::Buffer buffer = gpu_.memory.Pinned(input.size());
  std::vector<collectives::GpuCopy> copies;
  tensors_->input.Collect(input, collectives::AddressOf(buffer.data), copies);
  auto bytes = std::make_shared<std::optional<collectives::Bytes>>();
  if (Copy(copies)) *bytes = std::move(buffer).Seal();
  return bytes;
}

collectives::Buffer GpuBuffers::Reserve(const collectives::Layout& output) {
  return gpu_.memory.Pinned(output.size());
}

void GpuBuffers::WriteOutput(const collectives::Layout& output,
                             const collectives::Bytes& bytes) {
  collectives::Buffer joined;
  if (bytes.pieces().size() > 1) {
    joined = gpu_.memory.Pinned(bytes.size());
    bytes.CopyTo(joined.data);
  }
  std::vector<collectives::GpuCopy> copies;
  tensors_->output.Spread(
      collectives::AddressOf(joined.data != nullptr ? joined.data
                                                    : bytes.data()),
      output, copies);
  Copy(copies);
}

std::shared_ptr<const collectives::GpuTensors> GpuBuffers::OnGpu() {
  return IsReady() ? tensors_ : nullptr;
}

void GpuBuffers::Finish() {
  NoteEnd();
  Tell();
}

void GpuBuffers::Fail(const absl::Status& error) {
  NoteEnd();
  error_ = error;
  if (tensors_.use_count() == 1) Tell();
}

bool GpuBuffers::Settle(absl::Time now, bool /*hurry*/) {
  constexpr absl::Duration kAbortPatience = absl::Seconds(10);
  if (!patience_ends_) patience_ends_ = now + kAbortPatience;
  const bool in_use = tensors_.use_count() > 1;
  if (told() || (in_use && now < *patience_ends_)) return told();
  if (in_use) LogError("NCCL has not stopped 10 s after it was aborted.");
  Tell();
  return true;
}

void GpuBuffers::Tell() {
  const bool in_use = tensors_.use_count() > 1;
  tensors_.reset();
  error_.ok() ? SendDone(nullptr, {}) : SendError(error_, in_use);
}

}  // namespace muster::server
