// A call with tensors on a GPU that the daemon cannot take there: its replica
// is on a CPU, another GPU or another host, or some of its tensors are on the
// host. Those on GPUs are copied to the host when it starts, which waits for
// their streams, and results are copied back when it ends.
//
// Its Call owns it.

#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/session/host_memory_client.h"
#include "client/session/tensor_route.h"

namespace muster::client {

class HostStagedCall final : public HostCall {
 public:
  // The tensors are valid. `reads` is whether the inputs are more than shapes.
  static absl::StatusOr<std::unique_ptr<HostStagedCall>> Begin(
      HostMemoryClient& client, absl::Span<const TensorView> inputs, bool reads,
      absl::Span<const Tensor> outputs);

  // What the call takes in place of the caller's.
  absl::Span<const TensorView> inputs() const { return inputs_; }
  absl::Span<const Tensor> outputs() const { return outputs_; }

  // Replaces the call's outputs with the caller's, and copies the results
  // there.
  absl::Status Complete(CallTensors& tensors) override;

 private:
  HostStagedCall(HostMemoryClient& client, absl::Span<const TensorView> inputs,
                 absl::Span<const Tensor> outputs)
      : HostCall(client),
        places_(inputs),
        inputs_(inputs.begin(), inputs.end()),
        outputs_(outputs.begin(), outputs.end()),
        results_(outputs_) {}

  const ResultPlaces places_;
  std::vector<TensorView> inputs_;
  std::vector<Tensor> outputs_;
  std::vector<Tensor> results_;
};

}  // namespace muster::client
