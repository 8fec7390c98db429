// The two ends of a reduction, for whole tensors: into the type that its kernel
// accumulates in, and out of it. Thread-safe.

#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "collectives/kernels/kernels.h"
#include "muster/tensor.h"

namespace muster::client {

// A contiguous copy.
absl::StatusOr<Tensor> Widen(const collectives::Kernel& kernel,
                             const TensorView& input);

// The result of contiguous `sums` over `count` terms. It may be `sums` itself.
absl::StatusOr<Tensor> Narrow(const collectives::Kernel& kernel,
                              const Tensor& sums, int64_t count);

}  // namespace muster::client
