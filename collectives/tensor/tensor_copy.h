// Copies between tensors of one dtype and shape, of any strides, on the host or
// on GPUs. muster has no kernels of its own, so a strided tensor takes a
// two-dimensional copy for each index of its other dimensions. Thread-safe.

#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "collectives/cuda/cuda_library.h"
#include "muster/tensor.h"

namespace muster::collectives {

// Tensor::Empty, for a shape that makes `bytes`.
absl::StatusOr<Tensor> EmptyOnGpu(Shape shape, DType dtype, int64_t bytes,
                                  Gpu gpu);

// An error unless the view's memory is where it says. `gpu` is any that this
// process uses.
absl::Status CheckPlace(const Cuda& cuda, int gpu, const TensorView& view);

// Puts the copy on the stream of `on`.
absl::Status EnqueueCopy(const Cuda& cuda, const TensorView& source,
                         const Tensor& target, Gpu on);

// Checks the place of a view on a GPU, and waits for the work on its stream.
absl::Status AwaitStream(const TensorView& view);

// These two wait for the copy, but for neither tensor's stream. One of the
// tensors is contiguous.
absl::Status CopyNow(const TensorView& source, const Tensor& target);
absl::StatusOr<Tensor> CloneNow(const TensorView& source,
                                std::optional<Gpu> gpu = std::nullopt);

}  // namespace muster::collectives
