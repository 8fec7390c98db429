#include "server/session/gpu_shares.h"

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/limits.h"
#include "collectives/base/status_macros.h"
#include "server/codec/call_codec.h"

namespace muster::server {

// Freeing memory that another process has mapped is undefined.
GpuShares::~GpuShares() {
  for (auto& [id, block] : memory_)
    gpu_.memory.KeepUntilExit(std::move(block), pid_);
}

void GpuShares::Handle(const v1::Request& request) {
  if (request.has_share_event()) {
    const absl::Status status = Share(request.share_event());
    SendShared(request.share_event().id(),
               status.ok() ? absl::StatusOr<std::string>("") : status);
  } else if (request.has_allocate()) {
    SendShared(request.allocate().buffer(), Allocate(request.allocate()));
  } else if (const auto call = calls_.find(request.destination().call());
             call != calls_.end()) {  // It may have failed meanwhile.
    call->second->SetOutput(Locate(request.destination()));
  }
}

void GpuShares::SendShared(uint64_t id,
                           const absl::StatusOr<std::string>& handle) {
  v1::Reply reply;
  reply.mutable_shared()->set_buffer(id);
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

absl::Status GpuShares::CheckMayShare() const {
  // The daemon could not tell when memory that it has lent is safe to free.
  if (pid_ <= 0) {
    return absl::FailedPreconditionError(
        "the daemon cannot see it, from another PID namespace");
  }
  if (memory_.size() + events_.size() < kMaxGpuShares) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("A replica may share at most ", kMaxGpuShares,
                   " buffers and events of a GPU."));
}

absl::Status GpuShares::Share(const v1::ShareEvent& share) {
  MUSTER_RETURN_IF_ERROR(CheckMayShare());
  const int index = gpu_.copy_stream.index;
  MUSTER_ASSIGN_OR_RETURN(CUevent_st* const opened,
                          gpu_.cuda.OpenEvent(index, share.handle()));
  events_[share.id()].reset(opened,
                            [&cuda = gpu_.cuda, index](CUevent_st* dropped) {
                              cuda.DestroyEvent(index, dropped);
                            });
  return absl::OkStatus();
}

absl::StatusOr<std::string> GpuShares::Allocate(const v1::Allocate& allocate) {
  MUSTER_RETURN_IF_ERROR(CheckMayShare());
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
  if (handle.ok()) memory_[allocate.buffer()] = block;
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
    const auto found = memory_.find(piece.buffer());
    if (found == memory_.end())
      return collectives::Invalid(
          "a tensor is in no buffer that the daemon has lent");
    const collectives::GpuMemory::Block& block = found->second;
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
    const auto event = events_.find(id);
    if (event == events_.end())
      return collectives::Invalid("the replica has not shared its event");
    arguments.events.push_back(event->second);
  }
  return arguments;
}

absl::StatusOr<collectives::GpuTensors> GpuShares::Locate(
    const v1::Destination& destination) {
  if (destination.has_allocate()) {
    MUSTER_ASSIGN_OR_RETURN(const std::string handle,
                            Allocate(destination.allocate()));
    SendShared(destination.allocate().buffer(), handle);
  }
  collectives::GpuTensors tensors;
  MUSTER_RETURN_IF_ERROR(
      AddPieces(destination.gpu_output(), tensors.output, tensors));
  return tensors;
}

}  // namespace muster::server
