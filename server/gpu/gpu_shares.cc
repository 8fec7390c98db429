#include "server/gpu/gpu_shares.h"

#include <utility>

#include "collectives/fault.h"
#include "collectives/limits.h"
#include "muster/v1/worker.pb.h"

namespace muster::server {

// Freeing memory that another process has mapped is undefined.
GpuShares::~GpuShares() {
  for (auto& [id, memory] : memory_) {
    if (memory.lent) gpu_.memory.Bequeath(*std::move(memory.block), pid_);
  }
}

void GpuShares::Share(const v1::ShareGpu& share) {
  if (share.has_memory_handle()) {
    // The replica may have freed an earlier allocation at the same address.
    gpu_.Sweep();
    memory_[share.id()] = {gpu_.memory.Open(share.memory_handle())};
    return;
  }
  const collectives::Cuda& cuda = gpu_.cuda;
  const int index = gpu_.copy_stream.index;
  const absl::StatusOr<collectives::Cuda::Event> event =
      cuda.OpenEvent(index, share.event_handle());
  if (!event.ok()) {
    events_[share.id()] = event.status();
    return;
  }
  events_[share.id()] = std::shared_ptr<CUevent_st>(
      *event,
      [&cuda, index](CUevent_st* opened) { cuda.DestroyEvent(index, opened); });
}

absl::StatusOr<std::string> GpuShares::Allocate(const v1::Allocate& allocate) {
  if (allocate.bytes() <= 0 ||
      allocate.bytes() > 2 * collectives::kMaxCallBytes) {
    return collectives::Invalid("Cannot allocate ", allocate.bytes(),
                                " bytes.");
  }
  gpu_.Sweep();
  const absl::StatusOr<collectives::GpuMemory::Block> block =
      gpu_.memory.Allocate(allocate.bytes());
  if (!block.ok()) return block.status();
  const collectives::Address base = (*block)->base;
  absl::Status status =
      gpu_.cuda.Zero(base, allocate.bytes(), gpu_.copy_stream);
  status.Update(gpu_.cuda.Synchronize(gpu_.copy_stream));
  if (!status.ok()) return status;
  absl::StatusOr<std::string> handle =
      gpu_.cuda.ExportMemory(gpu_.copy_stream.index, base);
  if (handle.ok()) memory_[allocate.buffer()] = {block, /*lent=*/true};
  return handle;
}

void GpuShares::Unshare(uint64_t id) {
  memory_.erase(id);
  events_.erase(id);
}

template <typename Pieces>
absl::Status GpuShares::AddPieces(const Pieces& pieces,
                                  collectives::GpuSpace& space,
                                  collectives::GpuTensors& tensors) const {
  for (const v1::GpuPiece& piece : pieces) {
    const auto found = memory_.find(piece.buffer());
    if (found == memory_.end())
      return collectives::Invalid(
          "a tensor is in no buffer that the replica has shared");
    const auto& block = found->second.block;
    if (!block.ok()) {
      return collectives::Invalid("the daemon cannot map a tensor's memory: ",
                                  block.status().message());
    }
    if (!collectives::Region{piece.offset(), piece.size()}.FitsIn(
            (*block)->size) ||
        space.size() > collectives::kMaxCallBytes) {
      return collectives::Invalid("a tensor reaches past its buffer");
    }
    space.Append((*block)->base + piece.offset(), piece.size());
    tensors.owners.push_back(*block);
  }
  return absl::OkStatus();
}

absl::StatusOr<GpuPort::Brought> GpuShares::Locate(
    const v1::Call& call, const collectives::Descriptor& descriptor) const {
  GpuPort::Brought brought;
  collectives::GpuTensors& tensors = brought.tensors;
  absl::Status status = AddPieces(call.gpu_input(), tensors.input, tensors);
  status.Update(AddPieces(call.gpu_output(), tensors.output, tensors));
  if (!status.ok()) return status;
  if (tensors.input.size() != InputBytesOf(descriptor) ||
      tensors.output.size() != collectives::BytesOf(descriptor.outputs)) {
    return collectives::Invalid(
        "the pieces of GPU memory do not add up to the tensors");
  }
  for (const uint64_t id : call.gpu_events()) {
    const auto found = events_.find(id);
    if (found == events_.end())
      return collectives::Invalid("the replica has not shared its event");
    if (!found->second.ok()) {
      return collectives::Invalid(
          "the daemon cannot open the replica's event: ",
          found->second.status().message());
    }
    brought.events.push_back(*found->second);
  }
  return brought;
}

absl::StatusOr<collectives::GpuTensors> GpuShares::Locate(
    const v1::Destination& destination) const {
  collectives::GpuTensors tensors;
  if (absl::Status status =
          AddPieces(destination.gpu_output(), tensors.output, tensors);
      !status.ok())
    return status;
  return tensors;
}

}  // namespace muster::server
