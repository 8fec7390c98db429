// Sums and means along an axis as well as across replicas. Each replica sums
// its own tensors along the axis, and the call then adds up those sums and the
// lengths that they cover.

#ifndef MUSTER_CLIENT_AXIS_SUM_H_
#define MUSTER_CLIENT_AXIS_SUM_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/adapter.h"
#include "muster/dtype.h"
#include "muster/tensor.h"

namespace muster::client {

// `outputs` is empty, or has one for each input. What the sums no longer show,
// and replicas must yet agree on, is added to `structure`.
absl::StatusOr<std::unique_ptr<Adapter>> AdaptAxis(
    absl::Span<const TensorView> inputs, absl::Span<const Tensor> outputs,
    ReduceOp op, int axis, std::string& structure);

}  // namespace muster::client

#endif  // MUSTER_CLIENT_AXIS_SUM_H_
