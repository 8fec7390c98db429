// Arithmetic on shapes that cannot overflow, and how messages spell them.

#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "muster/dtype.h"
#include "muster/tensor.h"

namespace muster::collectives {

struct TensorSpec {
  DType dtype = DType::kFloat32;
  Shape shape;

  bool operator==(const TensorSpec&) const = default;
};

// The size of a contiguous tensor. Returns INVALID_ARGUMENT for an unknown
// dtype or a negative dimension, and RESOURCE_EXHAUSTED past kMaxDimensions or
// when the dimensions other than zeros multiply to more than kMaxCallBytes.
absl::StatusOr<int64_t> CheckedBytes(const TensorSpec& spec);
absl::StatusOr<int64_t> CheckedBytes(DType dtype, const Shape& shape);

// The same for a spec that has passed CheckedBytes.
int64_t BytesOf(const TensorSpec& spec);

// "float32[4,16]"; a scalar is "float32[]".
std::string ToString(const TensorSpec& spec);
std::string ToString(DType dtype, const Shape& shape);

}  // namespace muster::collectives
