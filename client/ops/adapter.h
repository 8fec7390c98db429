// Work that a replica does itself around a call, so that the daemons need only
// reduce and gather dense tensors. Its Call owns it, and the connection's lock
// guards it.

#pragma once

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "client/memory/tensor_space.h"
#include "muster/nest.h"
#include "muster/tensor.h"

namespace muster::client {

class Adapter {
 public:
  virtual ~Adapter() = default;

  // The caller's sparse tensors, until Begin.
  virtual absl::Span<const IndexedSlices> sparse() const { return {}; }
  // Runs when the call's turn has come, and no tensor may be read before it.
  // `outputs` are as many as the caller's, and take their place.
  virtual absl::Status Begin(absl::Span<const Tensor> outputs) = 0;
  // The tensors that the call describes to the other replicas. Before Begin,
  // they only say whether any is on a GPU.
  virtual absl::Span<const TensorView> inputs() const = 0;
  // Hears v1::Outcome::densified, and replaces the inputs if that calls for it.
  virtual absl::Status Densify(absl::Span<const bool> /*densified*/,
                               TensorSpace<TensorView>& /*inputs*/) {
    return absl::OkStatus();
  }
  // Makes the caller's results from the call's outputs.
  virtual absl::Status Finish(absl::Span<const Tensor> outputs) = 0;
  virtual internal::Results results() const = 0;
};

}  // namespace muster::client
