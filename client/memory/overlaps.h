// How the tensors of one call share memory with each other.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/memory/footprint.h"
#include "muster/tensor.h"

namespace muster::client {

// What a replica's results have to do with its own inputs.
enum class Flow : uint8_t {
  kAny,
  // Each element comes after the same element of the input has been read.
  kElementwise,
  // They are the inputs, as on the root of a broadcast.
  kUnchanged,
  // Nothing, as the inputs are only shapes.
  kUnread,
};

// An output that the call must not write.
struct Unwritten {
  size_t output = 0;
  // The earlier output that is the same view. If there is none, this one is its
  // own input, which is its result already.
  std::optional<size_t> repeats;
};

struct Overlaps {
  // The first may leave out what is in the second.
  Footprint reads;
  Footprint writes;
  // Whether all outputs are their own inputs, and those are the results.
  bool keeps_input = false;
  // Empty if it keeps its input.
  std::vector<Unwritten> unwritten;
  // Results arrive while inputs are still being read, so these inputs, which
  // overlap an output, must be copied first. In rising order.
  std::vector<size_t> overwritten;
};

// The overlaps, or what is wrong with the tensors. Outputs may share memory
// only if they are the same view, and their inputs are too.
absl::StatusOr<Overlaps> FindOverlaps(absl::Span<const TensorView> inputs,
                                      absl::Span<const Tensor> outputs,
                                      Flow flow);

// What is wrong with outputs whose results have nothing in common, if anything.
absl::Status CheckOutputs(absl::Span<const Tensor> outputs);

}  // namespace muster::client
