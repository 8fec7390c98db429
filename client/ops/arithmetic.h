// The little arithmetic on whole tensors that a replica does by itself. It
// follows the kernels' rules of rounding and wrapping. Results are contiguous,
// and share no memory with the arguments. Thread-safe.

#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "muster/tensor.h"

namespace muster::client {

// Whether it is a type of real or complex floats.
bool IsFloating(DType dtype);

absl::StatusOr<Tensor> Zeros(Shape shape, DType dtype);

// For a flexible input that the roll call has given this dtype and shape. It is
// contiguous, and holds numbers that the dtype can take, or nothing but zeros.
absl::StatusOr<Tensor> Convert(const TensorView& input, const Shape& shape,
                               DType dtype);

// Both must have one dtype and shape. `left` must be contiguous.
absl::StatusOr<Tensor> Add(const TensorView& left, const TensorView& right);
absl::StatusOr<Tensor> Subtract(const TensorView& left,
                                const TensorView& right);

// The dtype must be floating.
absl::StatusOr<Tensor> Divide(const TensorView& tensor, int64_t divisor);

// What `make` gives for each tensor, or the first error, a bad view's included.
absl::StatusOr<std::vector<Tensor>> MapTensors(
    absl::Span<const TensorView> tensors,
    absl::FunctionRef<absl::StatusOr<Tensor>(const TensorView&)> make);

}  // namespace muster::client
