#include "client/session/gpu_call.h"

#include <algorithm>

#include "cluster/spec/stall_clock.h"
#include "collectives/base/status_macros.h"
#include "collectives/tensor/shape.h"
#include "collectives/tensor/tensor_copy.h"

namespace muster::client {
namespace {

// Below this, a copy costs less than having the daemon open a handle.
constexpr int64_t kLeastExportedBytes = int64_t{64} << 10;

// As cudaMalloc aligns.
int64_t AlignedForGpu(int64_t offset) { return (offset + 255) / 256 * 256; }

}  // namespace

GpuCall::GpuCall(GpuMemoryClient& client, absl::Span<const TensorView> inputs,
                 absl::Span<const Tensor> outputs)
    : client_(client),
      cache_(client.cache()),
      cuda_(client.cuda()),
      gpu_(client.gpu()),
      places_(inputs) {
  const auto note_stream = [this](const TensorView& view) {
    if (view.gpu() && view.gpu()->index == gpu_ &&
        std::count(streams_.begin(), streams_.end(), *view.gpu()) == 0) {
      streams_.push_back(*view.gpu());
    }
  };
  std::for_each(inputs.begin(), inputs.end(), note_stream);
  std::for_each(outputs.begin(), outputs.end(), note_stream);
}

absl::Status GpuCall::Stage(const CallTensors& tensors) {
  Mutex& mutex = client_.connection().mutex;
  const MutexLock lock(mutex);
  PlaceAll(tensors);
  absl::Status status = TakeResources();
  if (status.ok()) {
    const MutexUnlock unlock(mutex);  // It may wait for room on a stream.
    status = EnqueueInputs();
  }
  if (!status.ok()) Release();
  return status;
}

void GpuCall::PlaceAll(const CallTensors& tensors) {
  const absl::Span<const TensorView> inputs = tensors.inputs.views();
  const std::vector<size_t>& overwritten = tensors.overwritten;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].num_bytes() == 0) continue;
    inputs_.push_back(
        Place(inputs[i],
              std::binary_search(overwritten.begin(), overwritten.end(), i)));
  }
  staging_bytes_ = AlignedForGpu(staging_bytes_);
  for (const Tensor& output : tensors.outputs.views()) {
    if (output.num_bytes() > 0)
      outputs_.push_back(Place(output, /*must_stage=*/false));
  }
}

GpuCall::Piece GpuCall::Place(const TensorView& view, bool must_stage) {
  const collectives::Address address = collectives::AddressOf(view.data());
  const int64_t bytes = view.num_bytes();
  if (!must_stage && view.contiguous()) {
    if (const std::optional<GpuIpcCache::DaemonBuffer> buffer =
            cache_.FindDaemonBuffer(address, bytes)) {
      return {.view = view,
              .buffer = buffer->id,
              .offset = static_cast<int64_t>(address - buffer->base)};
    }
    if (const auto exported = bytes < kLeastExportedBytes
                                  ? std::nullopt
                                  : cache_.TryExport(address, bytes)) {
      return {
          .view = view,
          .exported = exported,
          .offset = static_cast<int64_t>(address - exported->allocation.base)};
    }
  }
  return {.view = view,
          .offset = std::exchange(staging_bytes_, staging_bytes_ + bytes)};
}

absl::Status GpuCall::TakeResources() {
  MUSTER_ASSIGN_OR_RETURN(resources_.staging,
                          client_.TakeStaging(staging_bytes_));
  while (resources_.events.size() < streams_.size()) {
    MUSTER_ASSIGN_OR_RETURN(const GpuIpcCache::Event event, cache_.TakeEvent());
    resources_.events.push_back(event);
  }
  return absl::OkStatus();
}

Tensor GpuCall::StagedCopyOf(const Piece& piece) const {
  return {collectives::PointerTo(resources_.staging->base + piece.offset),
          piece.view.dtype(), piece.view.shape()};
}

// The events are recorded even after an error, as they also say when the
// staging memory is free again.
absl::Status GpuCall::EnqueueInputs() {
  absl::Status status;
  for (const Piece& input : inputs_) {
    if (!input.staged() || !status.ok()) continue;
    status =
        EnqueueCopy(cuda_, input.view, StagedCopyOf(input), *input.view.gpu());
  }
  for (size_t i = 0; i < streams_.size(); ++i)
    status.Update(cuda_.Record(resources_.events[i].event, streams_[i]));
  return status;
}

void GpuCall::Send(const CallTensors& /*tensors*/, int64_t /*inline_bytes*/,
                   v1::Request& request) {
  v1::Call& call = *request.mutable_call();
  call.mutable_call()->set_on_gpu(true);
  for (const Piece& input : inputs_) Describe(input, *call.add_gpu_input());
  for (const Piece& output : outputs_) Describe(output, *call.add_gpu_output());
  for (const GpuIpcCache::Event& event : resources_.events)
    call.add_gpu_events(event.id);
  client_.connection().mutex.AssertHeld();
  client_.connection().Send(request);
}

void GpuCall::Describe(const Piece& piece, v1::GpuPiece& message) {
  message.set_buffer(
      piece.exported ? cache_.Share(*piece.exported, cluster::MonotonicNow())
      : piece.buffer ? *piece.buffer
                     : resources_.staging->id);
  message.set_offset(piece.offset +
                     (piece.staged() ? resources_.staging->offset : 0));
  message.set_size(piece.view.num_bytes());
}

// They are this process's memory, so that they outlast the daemon.
absl::Status GpuCall::AddOutputs(const v1::Outcome& outcome, uint64_t call,
                                 CallTensors& tensors) {
  std::vector<collectives::TensorSpec> specs;
  int64_t end = 0;
  for (const v1::TensorSpec& spec : outcome.outputs()) {
    specs.push_back({static_cast<DType>(spec.dtype()),
                     {spec.shape().begin(), spec.shape().end()}});
    MUSTER_ASSIGN_OR_RETURN(const int64_t bytes, CheckedBytes(specs.back()));
    result_regions_.push_back({AlignedForGpu(end), bytes});
    end = AlignedForGpu(end) + bytes;
  }
  MUSTER_ASSIGN_OR_RETURN(results_,
                          Tensor::Empty({end}, DType::kUInt8, Gpu{gpu_}));
  const auto owner = std::make_shared<const Tensor>(results_);
  for (size_t i = 0; i < specs.size(); ++i) {
    const Tensor result(results_.mutable_data() + result_regions_[i].offset,
                        specs[i].dtype, specs[i].shape, {}, owner);
    tensors.outputs.Add(result.On(places_.Of(i, specs.size())));
  }
  return AnnounceResults(call);
}

// It is unshared at once, so that the daemon unmaps it when the call ends.
absl::Status GpuCall::AnnounceResults(uint64_t call) {
  if (results_.num_bytes() == 0) return absl::OkStatus();
  const std::optional<GpuIpcCache::Export> memory = cache_.TryExport(
      collectives::AddressOf(results_.data()), results_.num_bytes());
  if (!memory)
    return absl::InternalError("CUDA gives no IPC handle for the result");
  const uint64_t buffer = cache_.Share(*memory, cluster::MonotonicNow());
  v1::Request request;
  request.mutable_destination()->set_call(call);
  for (const collectives::Region& region : result_regions_) {
    if (region.run == 0) continue;
    v1::GpuPiece& piece = *request.mutable_destination()->add_gpu_output();
    piece.set_buffer(buffer);
    piece.set_offset(region.offset);
    piece.set_size(region.run);
  }
  client_.connection().mutex.AssertHeld();
  client_.connection().Send(request);
  cache_.Unshare(*memory);
  return absl::OkStatus();
}

// Not on the outputs' own streams, where the program may have put more work
// since the call.
absl::Status GpuCall::Complete(CallTensors& tensors) {
  if (tensors.keeps_input || std::none_of(outputs_.begin(), outputs_.end(),
                                          std::mem_fn(&Piece::staged)))
    return absl::OkStatus();
  MUSTER_ASSIGN_OR_RETURN(const Gpu stream, cuda_.CopyStream(gpu_));
  absl::Status status;
  for (const Piece& output : outputs_) {
    if (!output.staged()) continue;
    const TensorView& view = output.view;
    const Tensor target(const_cast<std::byte*>(view.data()), view.dtype(),
                        view.shape(), view.strides());
    status.Update(EnqueueCopy(cuda_, StagedCopyOf(output), target, stream));
  }
  status.Update(cuda_.Synchronize(stream));
  return status;
}

}  // namespace muster::client
