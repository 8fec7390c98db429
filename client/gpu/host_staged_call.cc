#include "client/gpu/host_staged_call.h"

#include <utility>

#include "absl/memory/memory.h"
#include "collectives/gpu/tensor_copy.h"

namespace muster::client {

absl::StatusOr<std::unique_ptr<HostStagedCall>> HostStagedCall::Begin(
    absl::Span<const TensorView> inputs, bool reads,
    absl::Span<const Tensor> outputs) {
  auto detour = absl::WrapUnique(new HostStagedCall(inputs, outputs));
  for (TensorView& input : detour->inputs_) {
    if (!reads || !input.gpu()) continue;
    absl::StatusOr<Tensor> copy = Tensor::CopyOf(input);
    if (!copy.ok()) return copy.status();
    input = *std::move(copy);
  }
  for (Tensor& output : detour->outputs_) {
    if (!output.gpu()) continue;
    if (absl::Status status = collectives::AwaitStream(output); !status.ok())
      return status;
    absl::StatusOr<Tensor> stand_in =
        Tensor::Empty(output.shape(), output.dtype());
    if (!stand_in.ok()) return stand_in.status();
    output = *std::move(stand_in);
  }
  return detour;
}

absl::Status HostStagedCall::End(TensorSpace<Tensor>& outputs, bool writes) {
  const TensorSpace<Tensor> on_host = std::exchange(outputs, {});
  const size_t count = on_host.views().size();
  for (size_t i = 0; i < count; ++i) {
    const Tensor& output = on_host.views()[i];
    if (outputs_.empty()) {
      const std::optional<Gpu> place = places_.Of(i, count);
      absl::StatusOr<Tensor> result =
          place ? collectives::CloneNow(output, place) : output;
      if (!result.ok()) return result.status();
      results_.push_back(*std::move(result));
    } else if (writes && results_[i].gpu()) {
      if (absl::Status status = collectives::CopyNow(output, results_[i]);
          !status.ok())
        return status;
    }
    outputs.Add(results_[i]);
  }
  inputs_.clear();
  outputs_.clear();
  return absl::OkStatus();
}

}  // namespace muster::client
