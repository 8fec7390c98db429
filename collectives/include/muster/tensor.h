// Tensors: a pointer, a dtype, a shape and strides.
//
// TensorView is read-only; Tensor may also be written. Both are handles, like
// NumPy arrays: a copy refers to the same elements. Memory that muster
// allocated lives until its last handle goes, and memory that the caller
// wrapped stays the caller's to keep alive. Handles are thread-compatible.
//
// Making a view never fails. One that makes no sense (a negative dimension,
// too few strides, a slice out of range) has an error in status(), which a
// collective passes on to every replica as this replica's bad argument. It is
// otherwise an empty float32 vector, and views derived from it keep the error.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "muster/dtype.h"

struct CUstream_st;  // NOLINT(readability-identifier-naming): CUDA's name.

namespace muster {

// Dimensions, outermost first. A scalar has none.
using Shape = absl::InlinedVector<int64_t, 4>;

// The distance in bytes between neighbours along each dimension. Any value is
// allowed, negative and zero included. Empty means row-major without gaps.
using Strides = absl::InlinedVector<int64_t, 4>;

// Where a tensor is, if not in host memory.
struct Gpu {
  // As CUDA numbers them in this process.
  int index = 0;
  // A cudaStream_t. muster touches the tensor only after the work that is on
  // this stream at the time of a call.
  CUstream_st* stream = nullptr;

  bool operator==(const Gpu&) const = default;
};

class TensorView {
 public:
  // An empty float32 vector.
  TensorView() = default;

  // `data` points at the first element. `owner`, if given, is held for as long
  // as this view or one derived from it exists.
  TensorView(const void* data, DType dtype, Shape shape, Strides strides = {},
             std::shared_ptr<const void> owner = nullptr);

  template <typename T>
  TensorView(const T* data, Shape shape, Strides strides = {})
      : TensorView(std::move(shape), std::move(strides), data, DTypeOf<T>()) {}

  // A one-dimensional view of `values`, which must outlive it.
  template <Element T>
  TensorView(const std::vector<T>& values)  // NOLINT(*-explicit-constructor)
      : TensorView(values.data(), {static_cast<int64_t>(values.size())}) {}

  // A view with this error, in place of a tensor that could not be had.
  static TensorView Invalid(absl::Status status);

  const absl::Status& status() const { return status_; }
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  // Always one per dimension.
  const Strides& strides() const { return strides_; }
  const std::byte* data() const { return data_; }
  int64_t num_elements() const { return num_elements_; }
  int64_t num_bytes() const { return num_elements_ * SizeOf(dtype_); }
  // Whether the elements lie in row-major order without gaps.
  bool contiguous() const { return contiguous_; }
  // Nothing for host memory.
  const std::optional<Gpu>& gpu() const { return gpu_; }

  // This view, saying that its memory is on `gpu`, or with nothing, on the
  // host. It copies no element.
  TensorView On(std::optional<Gpu> gpu) const;

  // Views of the same memory. Negative axes count from the end. Slice keeps
  // the indices [begin, end) of `axis`; Transpose swaps two axes.
  TensorView Slice(int axis, int64_t begin, int64_t end) const;
  TensorView Transpose(int axis_a = 0, int axis_b = 1) const;

  // The elements. Ends the program unless the view is contiguous and on the
  // host, and T is its dtype. uint8_t and uint16_t stand for the floats of
  // their size.
  template <typename T>
  absl::Span<const T> values() const {
    CheckValuesAre(DTypeOf<T>());
    // Braces would make a list of two bools.
    return absl::Span<const T>(reinterpret_cast<const T*>(data_),
                               static_cast<size_t>(num_elements_));
  }

 protected:
  // The other constructors end here. Passing references spares them a move,
  // which GCC 12 would flag in callers' code as a read of unset elements.
  TensorView(Shape&& shape, Strides&& strides, const void* data, DType dtype,
             std::shared_ptr<const void>&& owner = nullptr);

 private:
  // Checks the constructor's arguments and derives the other members.
  absl::Status Initialize();
  void CheckValuesAre(DType dtype) const;

  const std::byte* data_ = nullptr;
  DType dtype_ = DType::kFloat32;
  bool contiguous_ = true;
  int64_t num_elements_ = 0;
  Shape shape_ = {0};
  Strides strides_ = {4};
  std::shared_ptr<const void> owner_;
  std::optional<Gpu> gpu_;
  absl::Status status_;
};

class Tensor : public TensorView {
 public:
  Tensor() = default;

  // Wraps the caller's memory. The arguments are those of TensorView.
  Tensor(void* data, DType dtype, Shape shape, Strides strides = {},
         std::shared_ptr<const void> owner = nullptr)
      : TensorView(std::move(shape), std::move(strides), data, dtype,
                   std::move(owner)) {}

  template <typename T>
  Tensor(T* data, Shape shape, Strides strides = {})
      : TensorView(std::move(shape), std::move(strides), data,
                   DTypeOf<std::remove_const_t<T>>()) {
    static_assert(!std::is_const_v<T>, "read-only memory takes a TensorView");
  }

  template <Element T>
  Tensor(std::vector<T>& values)  // NOLINT(*-explicit-constructor)
      : TensorView(values) {}

  // Allocates a contiguous tensor whose elements are unspecified, on the host
  // or on `gpu`. Returns INVALID_ARGUMENT for a bad shape, RESOURCE_EXHAUSTED
  // without memory, and FAILED_PRECONDITION if the GPU cannot be used.
  static absl::StatusOr<Tensor> Empty(Shape shape, DType dtype,
                                      std::optional<Gpu> gpu = std::nullopt);

  // A contiguous copy of `source`, wherever that is, on the host or on `gpu`.
  // It waits for the source's stream, and for the copy.
  static absl::StatusOr<Tensor> CopyOf(const TensorView& source,
                                       std::optional<Gpu> gpu = std::nullopt);

  std::byte* mutable_data() const { return const_cast<std::byte*>(data()); }

  Tensor On(std::optional<Gpu> gpu) const {
    return Tensor(TensorView::On(gpu));
  }
  Tensor Slice(int axis, int64_t begin, int64_t end) const {
    return Tensor(TensorView::Slice(axis, begin, end));
  }
  Tensor Transpose(int axis_a = 0, int axis_b = 1) const {
    return Tensor(TensorView::Transpose(axis_a, axis_b));
  }

  // As values(), but writable.
  template <typename T>
  absl::Span<T> mutable_values() const {
    return absl::Span<T>(reinterpret_cast<T*>(mutable_data()),
                         values<T>().size());
  }

 private:
  explicit Tensor(TensorView view) : TensorView(std::move(view)) {}
};

}  // namespace muster
