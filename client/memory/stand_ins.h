// Tensors that take a call's results in place of the outputs that it must not
// write, such as the second of two tied weights. The daemon then needs to know
// nothing of those, and replicas may differ in which tensors they have tied.
//
// Its Call owns it.

#pragma once

#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "client/memory/overlaps.h"
#include "muster/tensor.h"

namespace muster::client {

class StandIns {
 public:
  // `exact` is whether equal inputs are sure to give results of the same bits.
  StandIns(absl::Span<const Tensor> given, std::vector<Unwritten> unwritten,
           bool exact);

  absl::Status Allocate();
  // The caller's outputs, and what the call takes in their place.
  absl::Span<const Tensor> given() const { return given_; }
  absl::Span<const Tensor> outputs() const { return outputs_; }

  // After the call: an error if an output that came twice got two results.
  absl::Status Check() const;

 private:
  const std::vector<Tensor> given_;
  const std::vector<Unwritten> unwritten_;
  const bool exact_;
  std::vector<Tensor> outputs_;
};

}  // namespace muster::client
