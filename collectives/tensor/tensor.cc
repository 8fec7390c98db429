#include "muster/tensor.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "collectives/base/status_macros.h"
#include "collectives/tensor/host_memory.h"
#include "collectives/tensor/shape.h"
#include "collectives/tensor/tensor_copy.h"
#include "muster/dtype.h"

namespace muster {
namespace {

using collectives::CheckedBytes;
using collectives::ToString;

// Whether every element of a non-empty view has an address, and no two are
// further apart than int64_t can say. Offsets within such a view never
// overflow.
bool IsAddressable(const TensorView& view) {
  int64_t lowest = 0;
  int64_t highest = SizeOf(view.dtype());
  for (size_t i = 0; i < view.shape().size(); ++i) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(view.strides()[i], view.shape()[i] - 1,
                               &reach)) {
      return false;
    }
    int64_t& bound = reach < 0 ? lowest : highest;
    if (__builtin_add_overflow(bound, reach, &bound)) return false;
  }
  const auto first = reinterpret_cast<uintptr_t>(view.data());
  int64_t span = 0;
  uintptr_t address = 0;
  return !__builtin_sub_overflow(highest, lowest, &span) &&
         !__builtin_add_overflow(first, lowest, &address) &&
         !__builtin_add_overflow(first, highest, &address);
}

// The stride of a dimension of one is never used, so it may be anything.
bool IsRowMajor(const TensorView& view) {
  int64_t expected = SizeOf(view.dtype());
  for (size_t i = view.shape().size(); i-- > 0;) {
    if (view.shape()[i] != 1 && view.strides()[i] != expected) return false;
    expected *= view.shape()[i];
  }
  return true;
}

absl::StatusOr<size_t> ResolveAxis(const TensorView& view, int axis) {
  if (!view.status().ok()) return view.status();
  const auto rank = static_cast<int>(view.shape().size());
  if (axis < -rank || axis >= rank) {
    return absl::InvalidArgumentError(
        absl::StrCat("Axis ", axis, " is out of range for ",
                     ToString(view.dtype(), view.shape()), "."));
  }
  return static_cast<size_t>(axis < 0 ? axis + rank : axis);
}

}  // namespace

TensorView::TensorView(const void* data, DType dtype, Shape shape,
                       Strides strides, std::shared_ptr<const void> owner)
    : TensorView(std::move(shape), std::move(strides), data, dtype,
                 std::move(owner)) {}

TensorView::TensorView(Shape&& shape, Strides&& strides, const void* data,
                       DType dtype, std::shared_ptr<const void>&& owner)
    : data_(static_cast<const std::byte*>(data)),
      dtype_(dtype),
      shape_(std::move(shape)),
      strides_(std::move(strides)),
      owner_(std::move(owner)) {
  if (absl::Status status = Initialize(); !status.ok()) {
    *this = Invalid(std::move(status));
  }
}

TensorView TensorView::Invalid(absl::Status status) {
  TensorView view;
  view.status_ = std::move(status);
  return view;
}

absl::Status TensorView::Initialize() {
  MUSTER_ASSIGN_OR_RETURN(const int64_t bytes, CheckedBytes(dtype_, shape_));
  const auto error = [this](const auto&... what) {
    return absl::InvalidArgumentError(
        absl::StrCat("Tensor ", ToString(dtype_, shape_), " has ", what...));
  };
  if (data_ == nullptr && bytes > 0) return error("a null data pointer.");
  num_elements_ = 1;
  for (const int64_t size : shape_) num_elements_ *= size;

  if (strides_.empty()) {
    strides_.resize(shape_.size());
    int64_t stride = SizeOf(dtype_);
    for (size_t i = shape_.size(); i-- > 0;) {
      strides_[i] = stride;
      stride *= std::max<int64_t>(shape_[i], 1);
    }
    return absl::OkStatus();
  }
  if (strides_.size() != shape_.size()) {
    return error("strides [", absl::StrJoin(strides_, ","),
                 "], but needs one per dimension.");
  }
  contiguous_ = num_elements_ == 0 || IsRowMajor(*this);
  if (!contiguous_ && !IsAddressable(*this)) {
    return error("strides [", absl::StrJoin(strides_, ","),
                 "], which reach outside the address space.");
  }
  return absl::OkStatus();
}

TensorView TensorView::Slice(int axis, int64_t begin, int64_t end) const {
  const absl::StatusOr<size_t> index = ResolveAxis(*this, axis);
  if (!index.ok()) return Invalid(index.status());
  if (begin < 0 || begin > end || end > shape_[*index]) {
    return Invalid(absl::InvalidArgumentError(
        absl::StrCat("Slice [", begin, ", ", end, ") is out of range for axis ",
                     axis, " of ", ToString(dtype_, shape_), ".")));
  }
  Shape shape = shape_;
  shape[*index] = end - begin;
  // An empty slice has no first element to point at.
  const bool empty = num_elements_ == 0 || begin == end;
  TensorView slice(empty ? data_ : data_ + begin * strides_[*index], dtype_,
                   std::move(shape), strides_, owner_);
  slice.gpu_ = gpu_;
  return slice;
}

TensorView TensorView::Transpose(int axis_a, int axis_b) const {
  const absl::StatusOr<size_t> a = ResolveAxis(*this, axis_a);
  if (!a.ok()) return Invalid(a.status());
  const absl::StatusOr<size_t> b = ResolveAxis(*this, axis_b);
  if (!b.ok()) return Invalid(b.status());
  Shape shape = shape_;
  Strides strides = strides_;
  std::swap(shape[*a], shape[*b]);
  std::swap(strides[*a], strides[*b]);
  TensorView transposed(data_, dtype_, std::move(shape), std::move(strides),
                        owner_);
  transposed.gpu_ = gpu_;
  return transposed;
}

TensorView TensorView::On(std::optional<Gpu> gpu) const {
  TensorView view = *this;
  view.gpu_ = gpu;
  return view;
}

void TensorView::CheckValuesAre(DType dtype) const {
  const bool is_half = dtype_ == DType::kFloat16 || dtype_ == DType::kBFloat16;
  const bool raw_bits = (dtype == DType::kUInt16 && is_half) ||
                        (dtype == DType::kUInt8 && IsFloat8(dtype_));
  if (status_.ok() && contiguous_ && !gpu_ && (dtype == dtype_ || raw_bits))
    return;
  const std::string cause =
      status_.ok() ? absl::StrCat("The tensor is ", ToString(dtype_, shape_),
                                  gpu_          ? " and on a GPU."
                                  : contiguous_ ? "."
                                                : " and not contiguous.")
                   : std::string(status_.message());
  const std::string message = absl::StrCat("muster: cannot read values as ",
                                           NameOf(dtype), ". ", cause, "\n");
  std::fputs(message.c_str(), stderr);
  std::abort();
}

absl::StatusOr<Tensor> Tensor::Empty(Shape shape, DType dtype,
                                     std::optional<Gpu> gpu) {
  MUSTER_ASSIGN_OR_RETURN(const int64_t bytes, CheckedBytes(dtype, shape));
  if (gpu) return collectives::EmptyOnGpu(std::move(shape), dtype, bytes, *gpu);
  std::shared_ptr<void> memory =
      collectives::AllocateOnHost(static_cast<size_t>(bytes));
  if (memory == nullptr) {
    return absl::ResourceExhaustedError(
        absl::StrCat("Out of memory: cannot allocate ", bytes, " bytes for ",
                     ToString(dtype, shape), "."));
  }
  void* data = memory.get();
  return Tensor(data, dtype, std::move(shape), {}, std::move(memory));
}

absl::StatusOr<Tensor> Tensor::CopyOf(const TensorView& source,
                                      std::optional<Gpu> gpu) {
  if (!source.status().ok()) return source.status();
  MUSTER_RETURN_IF_ERROR(collectives::AwaitStream(source));
  return collectives::CloneNow(source, gpu);
}

}  // namespace muster
