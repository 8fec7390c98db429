#include "client/session/gpu_call.h"

#include <algorithm>
#include <utility>

#include "absl/memory/memory.h"
#include "client/memory/footprint.h"
#include "collectives/base/status_macros.h"
#include "collectives/tensor/shape.h"
#include "collectives/tensor/tensor_copy.h"

namespace muster::client {
namespace {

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

absl::StatusOr<std::unique_ptr<GpuCall>> GpuCall::Begin(
    GpuMemoryClient& client, absl::Span<const TensorView> inputs, bool reads,
    absl::Span<const Tensor> outputs, absl::Span<const size_t> overwritten) {
  auto call = absl::WrapUnique(new GpuCall(client, inputs, outputs));
  const MutexLock lock(client.connection().mutex);
  call->PlaceAll(reads ? inputs : inputs.first(0), outputs, overwritten);
  if (call->staging_bytes_ == 0) return call;
  MUSTER_ASSIGN_OR_RETURN(GpuMemoryClient::Buffer staging,
                          client.TakeStaging(call->staging_bytes_));
  call->staging_ = staging.get();
  call->resources_.staging.push_back(std::move(staging));
  return call;
}

void GpuCall::PlaceAll(absl::Span<const TensorView> inputs,
                       absl::Span<const Tensor> outputs,
                       absl::Span<const size_t> overwritten) {
  const auto is_overwritten = [overwritten](size_t input) {
    return std::binary_search(overwritten.begin(), overwritten.end(), input);
  };
  for (size_t i = 0; i < inputs.size(); ++i)
    inputs_.push_back(Place(inputs[i], is_overwritten(i)));
  staging_bytes_ = AlignedForGpu(staging_bytes_);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const bool in_place = i < inputs.size() && !is_overwritten(i) &&
                          IsSameView(inputs[i], outputs[i]);
    outputs_.push_back(in_place ? inputs_[i]
                                : Place(outputs[i], /*must_stage=*/false));
  }
  for (std::vector<Piece>* pieces : {&inputs_, &outputs_}) {
    std::erase_if(*pieces, [](const Piece& piece) {
      return piece.view.num_bytes() == 0;
    });
  }
}

GpuCall::Piece GpuCall::Place(const TensorView& view, bool must_stage) {
  const collectives::Address address = collectives::AddressOf(view.data());
  const int64_t bytes = view.num_bytes();
  if (const std::optional<GpuIpcCache::DaemonBuffer> buffer =
          cache_.FindDaemonBuffer(address, bytes);
      buffer && !must_stage && view.contiguous()) {
    return {view, buffer->id, static_cast<int64_t>(address - buffer->base)};
  }
  return {view, std::nullopt,
          std::exchange(staging_bytes_, staging_bytes_ + bytes)};
}

absl::Status GpuCall::Stage(const CallTensors& /*tensors*/) {
  while (resources_.events.size() < streams_.size()) {
    const MutexLock lock(client_.connection().mutex);
    MUSTER_ASSIGN_OR_RETURN(const GpuIpcCache::Event event, cache_.TakeEvent());
    resources_.events.push_back(event);
  }
  return EnqueueInputs();  // Without the lock, as it may wait for room on a
                           // stream.
}

Tensor GpuCall::StagedCopyOf(const Piece& piece) const {
  return {collectives::PointerTo(staging_->base + piece.offset),
          piece.view.dtype(), piece.view.shape()};
}

// The events are recorded even after an error, as they also say when the
// staging memory is free again.
absl::Status GpuCall::EnqueueInputs() {
  absl::Status status;
  for (const Piece& input : inputs_) {
    if (input.buffer || !status.ok()) continue;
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

void GpuCall::Describe(const Piece& piece, v1::GpuPiece& message) const {
  message.set_buffer(piece.buffer ? *piece.buffer : staging_->id);
  message.set_offset(piece.offset + (piece.buffer ? 0 : staging_->offset));
  message.set_size(piece.view.num_bytes());
}

// They are this process's memory, so that they outlast the daemon.
absl::Status GpuCall::AddOutputs(const v1::Outcome& outcome, uint64_t call,
                                 CallTensors& tensors) {
  std::vector<collectives::TensorSpec> specs;
  std::vector<collectives::Region> regions;
  int64_t end = 0;
  for (const v1::TensorSpec& spec : outcome.outputs()) {
    specs.push_back({static_cast<DType>(spec.dtype()),
                     {spec.shape().begin(), spec.shape().end()}});
    MUSTER_ASSIGN_OR_RETURN(const int64_t bytes, CheckedBytes(specs.back()));
    regions.push_back({AlignedForGpu(end), bytes});
    end = AlignedForGpu(end) + bytes;
  }
  MUSTER_ASSIGN_OR_RETURN(results_,
                          Tensor::Empty({end}, DType::kUInt8, Gpu{gpu_}));
  const auto owner = std::make_shared<const Tensor>(results_);
  for (size_t i = 0; i < specs.size(); ++i) {
    const Tensor result(results_.mutable_data() + regions[i].offset,
                        specs[i].dtype, specs[i].shape, {}, owner);
    tensors.outputs.Add(result.On(places_.Of(i, specs.size())));
  }
  if (end > 0) AnnounceResults(call, regions);
  return absl::OkStatus();
}

// The thread that reads replies cannot wait for one, so new staging memory is
// named before it is known to exist.
void GpuCall::AnnounceResults(uint64_t call,
                              absl::Span<const collectives::Region> regions) {
  v1::Request request;
  v1::Destination& destination = *request.mutable_destination();
  destination.set_call(call);
  GpuIpcCache::DaemonBuffer place;
  if (GpuMemoryClient::Buffer idle = cache_.TakeStaging(results_.num_bytes())) {
    place = *idle;
    result_staging_ = resources_.staging.emplace_back(std::move(idle)).get();
  } else {
    unmapped_ = *destination.mutable_allocate() =
        client_.RequestStaging(results_.num_bytes());
    place.id = unmapped_->buffer();
  }
  for (const collectives::Region& region : regions) {
    if (region.run == 0) continue;
    v1::GpuPiece& piece = *destination.add_gpu_output();
    piece.set_buffer(place.id);
    piece.set_offset(place.offset + region.offset);
    piece.set_size(region.run);
  }
  client_.connection().mutex.AssertHeld();
  client_.connection().Send(request);
}

// Not on the outputs' own streams, where the program may have put more work
// since the call.
absl::Status GpuCall::Complete(CallTensors& tensors) {
  const auto is_staged = [](const Piece& piece) { return !piece.buffer; };
  const bool has_results = result_staging_ != nullptr || unmapped_;
  if (tensors.keeps_input ||
      (!has_results &&
       std::none_of(outputs_.begin(), outputs_.end(), is_staged)))
    return absl::OkStatus();
  MUSTER_ASSIGN_OR_RETURN(const Gpu stream, cuda_.CopyStream(gpu_));
  absl::Status status = has_results ? EnqueueResults(stream) : absl::OkStatus();
  for (const Piece& output : outputs_) {
    if (!is_staged(output)) continue;
    const TensorView& view = output.view;
    const Tensor target(const_cast<std::byte*>(view.data()), view.dtype(),
                        view.shape(), view.strides());
    status.Update(EnqueueCopy(cuda_, StagedCopyOf(output), target, stream));
  }
  status.Update(cuda_.Synchronize(stream));
  return status;
}

absl::Status GpuCall::EnqueueResults(Gpu stream) {
  collectives::GpuCopy copy = {.to = collectives::AddressOf(results_.data()),
                               .run = results_.num_bytes()};
  if (unmapped_) {
    MUSTER_ASSIGN_OR_RETURN(const GpuMemoryClient::Buffer buffer,
                            client_.Map(*std::exchange(unmapped_, {})));
    // No other call can take it before Complete has returned.
    cache_.AddStaging(buffer, copy.run);
    copy.from = buffer->base;
  } else {
    copy.from = result_staging_->base;
  }
  return cuda_.Copy(copy, stream);
}

bool GpuCall::Abandon() {
  for (auto& staging : std::exchange(resources_.staging, {}))
    cache_.Retire(std::move(staging));
  return std::any_of(outputs_.begin(), outputs_.end(), [](const Piece& output) {
    return output.buffer.has_value();
  });
}

void GpuCall::Release() {
  cache_.Return(std::exchange(resources_, {}));
  if (!unmapped_) return;
  const uint64_t id = std::exchange(unmapped_, {})->buffer();
  client_.connection().mutex.AssertHeld();
  client_.connection().ForgetShared(id);
  cache_.SendUnshare(id);
}

}  // namespace muster::client
