#include "collectives/tensor/shape.h"

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "collectives/base/limits.h"

namespace muster::collectives {

absl::StatusOr<int64_t> CheckedBytes(DType dtype, const Shape& shape) {
  int64_t bytes = SizeOf(dtype);
  if (bytes == 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("Unknown dtype ", static_cast<int>(dtype), "."));
  }
  if (shape.size() > kMaxDimensions) {
    return absl::ResourceExhaustedError(
        absl::StrCat("A tensor has ", shape.size(),
                     " dimensions; the limit is ", kMaxDimensions, "."));
  }
  bool empty = false;
  bool overflowed = false;
  for (const int64_t size : shape) {
    if (size < 0) {
      return absl::InvalidArgumentError(absl::StrCat(
          "Tensor ", ToString(dtype, shape), " has a negative dimension."));
    }
    if (size == 0) {
      empty = true;
    } else if (__builtin_mul_overflow(bytes, size, &bytes)) {
      overflowed = true;
    }
  }
  if (overflowed || bytes > kMaxCallBytes) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "The dimensions of ", ToString(dtype, shape),
        " multiply to more than the limit of ", kMaxCallBytes, " bytes."));
  }
  return empty ? 0 : bytes;
}

absl::StatusOr<int64_t> CheckedBytes(const TensorSpec& spec) {
  return CheckedBytes(spec.dtype, spec.shape);
}

int64_t BytesOf(const TensorSpec& spec) {
  int64_t bytes = SizeOf(spec.dtype);
  for (const int64_t size : spec.shape) bytes *= size;
  return bytes;
}

std::string ToString(DType dtype, const Shape& shape) {
  return absl::StrCat(NameOf(dtype), "[", absl::StrJoin(shape, ","), "]");
}

std::string ToString(const TensorSpec& spec) {
  return ToString(spec.dtype, spec.shape);
}

}  // namespace muster::collectives
