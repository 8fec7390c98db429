// Sums and means along an axis as well as across replicas. Each replica sums
// its own tensors along the axis, and the call then adds up those sums and the
// lengths that they cover.

#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/ops/adapter.h"
#include "muster/dtype.h"
#include "muster/tensor.h"
#include "muster/v1/call.pb.h"

namespace muster::client {

// `outputs` is empty, or has one for each input. What the sums no longer show,
// and replicas must yet agree on, is added to the structure in `descriptor`.
absl::StatusOr<std::unique_ptr<Adapter>> AdaptAxis(
    absl::Span<const TensorView> inputs, absl::Span<const Tensor> outputs,
    ReduceOp op, int axis, v1::Descriptor& descriptor);

}  // namespace muster::client
