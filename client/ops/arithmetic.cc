#include "client/ops/arithmetic.h"

#include <algorithm>
#include <complex>
#include <cstddef>
#include <utility>

#include "client/ops/accumulators.h"
#include "collectives/base/status_macros.h"
#include "collectives/kernels/kernels.h"

namespace muster::client {
namespace {

using collectives::FindKernel;
using collectives::Kernel;

template <typename T>
void NegateAs(const Tensor& tensor) {
  T* const first = reinterpret_cast<T*>(tensor.mutable_data());
  std::transform(first, first + tensor.num_bytes() / sizeof(T), first,
                 [](T value) { return static_cast<T>(-value); });
}

// Of contiguous accumulators, and so never of 16-bit floats. Integers wrap.
void Negate(const Tensor& tensor) {
  const DType dtype = tensor.dtype();
  if (dtype == DType::kFloat32 || dtype == DType::kComplex64) {
    return NegateAs<float>(tensor);
  }
  if (IsFloating(dtype)) return NegateAs<double>(tensor);
  switch (SizeOf(dtype)) {
    case 1:
      return NegateAs<uint8_t>(tensor);
    case 2:
      return NegateAs<uint16_t>(tensor);
    case 4:
      return NegateAs<uint32_t>(tensor);
    default:
      return NegateAs<uint64_t>(tensor);
  }
}

// Whether it knows the input's dtype.
template <typename To>
bool CastInto(const TensorView& input, const Tensor& result) {
  const auto cast = [&]<typename From>(absl::Span<const From> values) {
    std::transform(values.begin(), values.end(),
                   result.mutable_values<To>().begin(),
                   [](From value) { return static_cast<To>(value); });
    return true;
  };
  switch (input.dtype()) {
    case DType::kBool:
      return cast(input.values<bool>());
    case DType::kInt64:
      return cast(input.values<int64_t>());
    case DType::kUInt64:
      return cast(input.values<uint64_t>());
    case DType::kFloat64:
      return cast(input.values<double>());
    default:
      return false;
  }
}

bool Cast(const TensorView& input, const Tensor& result) {
  switch (result.dtype()) {
    case DType::kInt64:
      return CastInto<int64_t>(input, result);
    case DType::kUInt64:
      return CastInto<uint64_t>(input, result);
    case DType::kFloat32:
      return CastInto<float>(input, result);
    case DType::kFloat64:
      return CastInto<double>(input, result);
    case DType::kComplex128:
      return CastInto<std::complex<double>>(input, result);
    default:
      return false;
  }
}

absl::StatusOr<Tensor> Sum(TensorView left, const TensorView& right,
                           bool subtracts) {
  const Kernel& kernel = *FindKernel(left.dtype(), ReduceOp::kSum);
  if (kernel.widen != nullptr) {
    MUSTER_ASSIGN_OR_RETURN(left, Widen(kernel, left));
  }
  MUSTER_ASSIGN_OR_RETURN(Tensor sum, Widen(kernel, right));
  if (subtracts) Negate(sum);
  kernel.combine(left.data(), sum.data(), sum.mutable_data(), nullptr,
                 sum.num_elements());
  return Narrow(kernel, sum, 1);
}

}  // namespace

bool IsFloating(DType dtype) {
  return dtype >= DType::kFloat16 && dtype <= DType::kComplex128;
}

absl::StatusOr<Tensor> Zeros(Shape shape, DType dtype) {
  absl::StatusOr<Tensor> tensor = Tensor::Empty(std::move(shape), dtype);
  if (tensor.ok()) {
    std::fill_n(tensor->mutable_data(), tensor->num_bytes(), std::byte());
  }
  return tensor;
}

absl::StatusOr<Tensor> Convert(const TensorView& input, const Shape& shape,
                               DType dtype) {
  MUSTER_ASSIGN_OR_RETURN(Tensor result, Zeros(shape, dtype));
  if (input.contiguous() && !input.gpu() &&
      ((input.shape() == shape && Cast(input, result)) ||
       std::all_of(input.data(), input.data() + input.num_bytes(),
                   [](std::byte byte) { return byte == std::byte(); })))
    return result;
  return absl::InternalError("the daemon asked for a conversion that is none");
}

absl::StatusOr<Tensor> Add(const TensorView& left, const TensorView& right) {
  return Sum(left, right, /*subtracts=*/false);
}

absl::StatusOr<Tensor> Subtract(const TensorView& left,
                                const TensorView& right) {
  return Sum(left, right, /*subtracts=*/true);
}

absl::StatusOr<Tensor> Divide(const TensorView& tensor, int64_t divisor) {
  const Kernel& kernel = *FindKernel(tensor.dtype(), ReduceOp::kMean);
  const absl::StatusOr<Tensor> wide = Widen(kernel, tensor);
  return wide.ok() ? Narrow(kernel, *wide, divisor) : wide;
}

absl::StatusOr<std::vector<Tensor>> MapTensors(
    absl::Span<const TensorView> tensors,
    absl::FunctionRef<absl::StatusOr<Tensor>(const TensorView&)> make) {
  std::vector<Tensor> results;
  results.reserve(tensors.size());
  for (const TensorView& tensor : tensors) {
    if (!tensor.status().ok()) return tensor.status();
    MUSTER_ASSIGN_OR_RETURN(Tensor result, make(tensor));
    results.push_back(std::move(result));
  }
  return results;
}

}  // namespace muster::client
