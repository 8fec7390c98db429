// Sums and means of IndexedSlices. The roll call compares the two ways of
// moving them: each rank's rows to all others, or a dense sum and a mask of its
// rows.

#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "client/ops/adapter.h"
#include "muster/dtype.h"
#include "muster/nest.h"

namespace muster::client {

// For leaves of which some are sparse, in a group of `replicas`. The error says
// what is wrong with one.
absl::StatusOr<std::unique_ptr<Adapter>> AdaptSparse(
    const internal::Leaves& leaves, ReduceOp op, int replicas);

}  // namespace muster::client
