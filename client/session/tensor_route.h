// Where a call's tensors are, and how the daemon gets at them: in host memory
// (host_memory_client.h), on the replica's GPU (gpu_call.h), or on a GPU by way
// of the host (host_staged_call.h).
//
// Its Call owns it, and calls the methods in the order given here. All but
// Stage run under the connection's lock.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "client/memory/tensor_space.h"
#include "muster/tensor.h"
#include "muster/v1/worker.pb.h"

namespace muster::client {

// The tensors that the daemon hears of.
struct CallTensors {
  TensorSpace<TensorView> inputs;
  TensorSpace<Tensor> outputs;
  // As in Overlaps.
  bool keeps_input = false;
  std::vector<size_t> overwritten;
};

class TensorRoute {
 public:
  virtual ~TensorRoute() = default;

  // Gets the tensors ready, which may take long. An error is the call's
  // refusal.
  virtual absl::Status Stage(const CallTensors& tensors) = 0;
  // Adds to the request where they are, and sends it. Inputs of up to
  // `inline_bytes` may go with it.
  virtual void Send(const CallTensors& tensors, int64_t inline_bytes,
                    v1::Request& request) = 0;
  // For a call that brought no outputs: makes those that the outcome lists.
  virtual absl::Status AddOutputs(const v1::Outcome& outcome, uint64_t call,
                                  CallTensors& tensors) = 0;
  // After success: puts the results where the caller wants them.
  virtual absl::Status Complete(CallTensors& tensors) = 0;
  // After a failure that may have left the daemon at work on a GPU. Returns
  // whether that can reach the caller's outputs.
  virtual bool Abandon() { return false; }
  // After any end, even before Send.
  virtual void Release() = 0;
};

// Where a call's results go when the caller brings no outputs: each where its
// input is, or where the first is if they do not pair up. Immutable.
class ResultPlaces {
 public:
  explicit ResultPlaces(absl::Span<const TensorView> inputs) {
    for (const TensorView& input : inputs) places_.push_back(input.gpu());
  }

  std::optional<Gpu> Of(size_t result, size_t results) const {
    if (places_.empty()) return std::nullopt;
    return places_[results == places_.size() ? result : 0];
  }

 private:
  std::vector<std::optional<Gpu>> places_;
};

}  // namespace muster::client
