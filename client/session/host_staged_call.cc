#include "client/session/host_staged_call.h"

#include <utility>

#include "absl/memory/memory.h"
#include "collectives/base/status_macros.h"
#include "collectives/tensor/tensor_copy.h"

namespace muster::client {

absl::StatusOr<std::unique_ptr<HostStagedCall>> HostStagedCall::Begin(
    HostMemoryClient& client, absl::Span<const TensorView> inputs, bool reads,
    absl::Span<const Tensor> outputs) {
  auto call = absl::WrapUnique(new HostStagedCall(client, inputs, outputs));
  for (TensorView& input : call->inputs_) {
    if (!reads || !input.gpu()) continue;
    MUSTER_ASSIGN_OR_RETURN(input, Tensor::CopyOf(input));
  }
  for (Tensor& output : call->outputs_) {
    if (!output.gpu()) continue;
    MUSTER_RETURN_IF_ERROR(collectives::AwaitStream(output));
    MUSTER_ASSIGN_OR_RETURN(output,
                            Tensor::Empty(output.shape(), output.dtype()));
  }
  return call;
}

absl::Status HostStagedCall::Complete(CallTensors& tensors) {
  const TensorSpace<Tensor> on_host = std::exchange(tensors.outputs, {});
  const size_t count = on_host.views().size();
  for (size_t i = 0; i < count; ++i) {
    const Tensor& output = on_host.views()[i];
    if (outputs_.empty()) {
      const std::optional<Gpu> place = places_.Of(i, count);
      MUSTER_ASSIGN_OR_RETURN(
          Tensor result, place ? collectives::CloneNow(output, place) : output);
      results_.push_back(std::move(result));
    } else if (!tensors.keeps_input && results_[i].gpu()) {
      MUSTER_RETURN_IF_ERROR(collectives::CopyNow(output, results_[i]));
    }
    tensors.outputs.Add(results_[i]);
  }
  inputs_.clear();
  outputs_.clear();
  return absl::OkStatus();
}

}  // namespace muster::client
