// A Session's requests that concern its GPU.

#include <utility>

#include "absl/strings/str_cat.h"
#include "muster/v1/worker.pb.h"
#include "server/call_codec.h"
#include "server/gpu/gpu_shares.h"
#include "server/session.h"

namespace muster::server {

absl::Status Session::DispatchGpu(const v1::Request& request) {
  if (gpu_ == nullptr) {
    return absl::InvalidArgumentError(
        "Only a replica on a GPU of this host can share GPU memory.");
  }
  if (request.has_destination()) {
    const auto call = calls_.find(request.destination().call());
    // It may have failed meanwhile.
    if (auto* buffers = call == calls_.end()
                            ? nullptr
                            : dynamic_cast<GpuBuffers*>(call->second.get())) {
      buffers->SetOutput(gpu_->Locate(request.destination()));
    }
    return absl::OkStatus();
  }
  // A call that needs what there was no room for is refused.
  const bool has_room = gpu_->size() < kMaxGpuShares;
  if (request.has_share_gpu()) {
    if (has_room) gpu_->Share(request.share_gpu());
    return absl::OkStatus();
  }
  const absl::StatusOr<std::string> handle =
      has_room ? gpu_->Allocate(request.allocate())
               : absl::ResourceExhaustedError(
                     absl::StrCat("A replica may share at most ", kMaxGpuShares,
                                  " buffers and events of a GPU."));
  v1::Reply reply;
  reply.mutable_shared()->set_buffer(request.allocate().buffer());
  if (handle.ok()) {
    reply.mutable_shared()->set_memory_handle(*handle);
  } else {
    Encode(handle.status(), *reply.mutable_shared()->mutable_error());
  }
  transfer_.Send(reply);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<ClientBuffers>> Session::MakeGpuBuffers(
    const v1::Call& call, const collectives::Submission& submission) {
  const collectives::Descriptor& descriptor = submission.descriptor;
  if (absl::Status status = Validate(descriptor); !status.ok()) return status;
  if (gpu_ == nullptr || descriptor.can_densify ||
      (submission.input && submission.input->size() > 0)) {
    return absl::InvalidArgumentError(
        "on_gpu is for a replica on a GPU of this host, and goes with neither "
        "data nor can_densify");
  }
  absl::StatusOr<GpuBuffers::Arguments> brought =
      gpu_->Locate(call, descriptor);
  if (!brought.ok()) return brought.status();
  return std::make_shared<GpuBuffers>(
      call.id(), transfer_, ended_calls_, gpu_->gpu(), *abandoned_,
      *std::move(brought),
      [this, group = call.group()](const absl::Status& fault) {
        faults_.emplace_back(group, fault);
      });
}

}  // namespace muster::server
