#include "server/session/gpu_shares.h"

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/limits.h"
#include "collectives/base/status_macros.h"
#include "server/codec/call_codec.h"

namespace muster::server {

// Freeing memory that another process has mapped is undefined.
GpuShares::~GpuShares() {
  for (auto& [id, memory] : memory_) {
    if (memory.handle.empty())
      gpu_.memory.KeepUntilExit(std::move(memory.block), pid_);
  }
}

void GpuShares::Handle(const v1::Request& request) {
  if (request.has_share_gpu()) return Share(request.share_gpu());
  if (request.has_destination()) {
    // The call may have failed meanwhile.
    const auto call = calls_.find(request.destination().call());
    if (call != calls_.end())
      call->second->SetOutput(Locate(request.destination()));
    return;
  }
  const absl::StatusOr<std::string> handle = Allocate(request.allocate());
  v1::Reply reply;
  reply.mutable_shared()->set_buffer(request.allocate().buffer());
  if (handle.ok()) {
    reply.mutable_shared()->set_memory_handle(*handle);
  } else {
    Encode(handle.status(), *reply.mutable_shared()->mutable_error());
  }
  transfer_.Send(reply);
}

absl::StatusOr<std::shared_ptr<ClientBuffers>> GpuShares::MakeBuffers(
    ClientBuffers::Origin origin, const v1::Call& call,
    const collectives::Descriptor& descriptor) {
  MUSTER_ASSIGN_OR_RETURN(GpuBuffers::Arguments arguments,
                          Locate(call, descriptor));
  origin.on_end = [this, id = call.id(), then = std::move(origin.on_end)] {
    calls_.erase(id);
    then();
  };
  auto buffers = std::make_shared<GpuBuffers>(
      std::move(origin), gpu_, abandoned_, std::move(arguments),
      [this, group = call.group()](const absl::Status& error) {
        faults_.push_back({group, error});
      });
  calls_[call.id()] = buffers.get();
  return buffers;
}

// A call that needs what there was no room for is refused.
void GpuShares::Share(const v1::ShareGpu& share) {
  constexpr size_t kMostHandleBytes = 256;
  if (!has_room() || share.ByteSizeLong() > kMostHandleBytes) return;
  if (share.memory_handle().empty()) {
    events_[share.id()] = {share.event_handle()};
  } else {
    memory_[share.id()] = {share.memory_handle()};
  }
}

absl::StatusOr<collectives::GpuMemory::Block> GpuShares::FindMemory(
    uint64_t id) {
  const auto found = memory_.find(id);
  if (found == memory_.end())
    return collectives::Invalid(
        "a tensor is in no buffer that the replica has shared");
  Memory& memory = found->second;
  if (memory.block != nullptr) return memory.block;
  // The replica may have freed an earlier allocation at the same address.
  gpu_.all.Sweep();
  const auto block = gpu_.memory.Open(memory.handle);
  if (block.ok()) return memory.block = *block;
  return collectives::Invalid("the daemon cannot map a tensor's memory: ",
                              block.status().message());
}

absl::StatusOr<std::shared_ptr<CUevent_st>> GpuShares::FindEvent(uint64_t id) {
  const auto found = events_.find(id);
  if (found == events_.end())
    return collectives::Invalid("the replica has not shared its event");
  Event& event = found->second;
  if (event.opened != nullptr) return event.opened;
  const int index = gpu_.copy_stream.index;
  const auto opened = gpu_.cuda.OpenEvent(index, event.handle);
  if (!opened.ok())
    return collectives::Invalid("the daemon cannot open the replica's event: ",
                                opened.status().message());
  event.opened.reset(*opened, [&cuda = gpu_.cuda, index](CUevent_st* dropped) {
    cuda.DestroyEvent(index, dropped);
  });
  return event.opened;
}

absl::StatusOr<std::string> GpuShares::Allocate(const v1::Allocate& allocate) {
  if (!has_room()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("A replica may share at most ", kMaxGpuShares,
                     " buffers and events of a GPU."));
  }
  if (allocate.bytes() <= 0 ||
      allocate.bytes() > 2 * collectives::kMaxCallBytes) {
    return collectives::Invalid("Cannot allocate ", allocate.bytes(),
                                " bytes.");
  }
  gpu_.all.Sweep();
  MUSTER_ASSIGN_OR_RETURN(const collectives::GpuMemory::Block block,
                          gpu_.memory.Allocate(allocate.bytes()));
  const collectives::Address base = block->base;
  absl::Status status =
      gpu_.cuda.Zero(base, allocate.bytes(), gpu_.copy_stream);
  status.Update(gpu_.cuda.Synchronize(gpu_.copy_stream));
  if (!status.ok()) return status;
  absl::StatusOr<std::string> handle =
      gpu_.cuda.ExportMemory(gpu_.copy_stream.index, base);
  if (handle.ok()) memory_[allocate.buffer()] = {.block = block};
  return handle;
}

void GpuShares::Unshare(uint64_t id) {
  memory_.erase(id);
  events_.erase(id);
}

template <typename Pieces>
absl::Status GpuShares::AddPieces(const Pieces& pieces,
                                  collectives::GpuSpace& space,
                                  collectives::GpuTensors& tensors) {
  for (const v1::GpuPiece& piece : pieces) {
    MUSTER_ASSIGN_OR_RETURN(const auto block, FindMemory(piece.buffer()));
    if (!collectives::Region{piece.offset(), piece.size()}.FitsIn(
            block->size) ||
        space.size() > collectives::kMaxCallBytes) {
      return collectives::Invalid("a tensor reaches past its buffer");
    }
    space.Append(block->base + piece.offset(), piece.size(), block->base);
    tensors.owners.push_back(block);
  }
  return absl::OkStatus();
}

absl::StatusOr<GpuBuffers::Arguments> GpuShares::Locate(
    const v1::Call& call, const collectives::Descriptor& descriptor) {
  GpuBuffers::Arguments arguments;
  collectives::GpuTensors& tensors = arguments.tensors;
  MUSTER_RETURN_IF_ERROR(AddPieces(call.gpu_input(), tensors.input, tensors));
  MUSTER_RETURN_IF_ERROR(AddPieces(call.gpu_output(), tensors.output, tensors));
  if (tensors.input.size() != InputBytesOf(descriptor) ||
      tensors.output.size() != collectives::BytesOf(descriptor.outputs)) {
    return collectives::Invalid(
        "the pieces of GPU memory do not add up to the tensors");
  }
  for (const uint64_t id : call.gpu_events()) {
    MUSTER_ASSIGN_OR_RETURN(const auto event, FindEvent(id));
    arguments.events.push_back(event);
  }
  return arguments;
}

absl::StatusOr<collectives::GpuTensors> GpuShares::Locate(
    const v1::Destination& destination) {
  collectives::GpuTensors tensors;
  MUSTER_RETURN_IF_ERROR(
      AddPieces(destination.gpu_output(), tensors.output, tensors));
  return tensors;
}

}  // namespace muster::server
