#include "client/python/native/tensors.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <string>

#include "client/python/native/ndarrays.h"
#include "client/python/native/status.h"

namespace muster::python {
namespace {

using DlpackCode = nb::dlpack::dtype_code;

// Indexed by DType, from 1.
constexpr std::array kDlpackCodes = {DlpackCode::Bool,
                                     DlpackCode::Int,
                                     DlpackCode::Int,
                                     DlpackCode::Int,
                                     DlpackCode::Int,
                                     DlpackCode::UInt,
                                     DlpackCode::UInt,
                                     DlpackCode::UInt,
                                     DlpackCode::UInt,
                                     DlpackCode::Float,
                                     DlpackCode::Bfloat,
                                     DlpackCode::Float,
                                     DlpackCode::Float,
                                     DlpackCode::Complex,
                                     DlpackCode::Complex,
                                     DlpackCode::Float8_E4M3FN,
                                     DlpackCode::Float8_E4M3FNUZ,
                                     DlpackCode::Float8_E5M2,
                                     DlpackCode::Float8_E5M2FNUZ,
                                     DlpackCode::Float8_E8M0FNU};

nb::dlpack::dtype DlpackTypeOf(DType dtype) {
  return {static_cast<uint8_t>(kDlpackCodes.at(static_cast<size_t>(dtype) - 1)),
          static_cast<uint8_t>(8 * SizeOf(dtype)), 1};
}

Array FromNumpy(nb::handle ndarray, int dtype, bool is_own) {
  Array array = FromNdarray(ndarray, static_cast<DType>(dtype));
  array.writable &= is_own;
  return array;
}

// The strides count elements.
Array FromAddress(nb::handle owner, uintptr_t address, int dtype,
                  const std::vector<int64_t>& shape,
                  const std::vector<int64_t>& strides, std::optional<int> gpu,
                  uintptr_t stream, bool is_own) {
  Strides in_bytes(strides.begin(), strides.end());
  for (int64_t& stride : in_bytes) stride *= SizeOf(static_cast<DType>(dtype));
  TensorView view(reinterpret_cast<void*>(address), static_cast<DType>(dtype),
                  Shape(shape.begin(), shape.end()), std::move(in_bytes),
                  Keep(owner));
  if (gpu) view = view.On(Gpu{*gpu, reinterpret_cast<CUstream_st*>(stream)});
  return {std::move(view), is_own};
}

// Whether a write to the capsule's memory is allowed, and reaches its producer.
// Capsules from before DLPack 1.0 cannot say otherwise.
bool MayBeWritten(nb::handle capsule) {
  // The start of DLManagedTensorVersioned.
  struct Versioned {
    uint32_t major_version;
    uint32_t minor_version;
    const void* context;
    const void* deleter;
    uint64_t flags;
  };
  constexpr const char* kName = "dltensor_versioned";
  constexpr uint64_t kReadOnly = 1;
  constexpr uint64_t kIsCopy = 2;
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return true;
  const auto* managed =
      static_cast<const Versioned*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  if (managed->major_version != 1)
    throw nb::type_error("the tensor has an unknown version of DLPack");
  return (managed->flags & (kReadOnly | kIsCopy)) == 0;
}

// A producer on a GPU has made the default stream wait for its own.
Array FromDlpack(nb::handle capsule, bool is_own) {
  is_own &= MayBeWritten(capsule);
  const auto array = nb::cast<nb::ndarray<nb::ro>>(capsule, /*convert=*/false);
  const int device = array.device_type();
  const bool on_gpu = device == nb::device::cuda::value ||
                      device == nb::device::cuda_managed::value;
  if (!on_gpu && !IsOnHost(device)) {
    throw nb::type_error(
        "the tensor is neither on the host nor on a CUDA device");
  }
  const std::optional<DType> dtype = DTypeOf(array.dtype());
  if (!dtype) throw nb::type_error("muster has no such dtype");
  const nb::capsule owner(new auto(array), [](void* held) noexcept {
    delete static_cast<nb::ndarray<nb::ro>*>(held);
  });
  return FromAddress(owner, reinterpret_cast<uintptr_t>(array.data()),
                     static_cast<int>(*dtype),
                     {array.shape_ptr(), array.shape_ptr() + array.ndim()},
                     {array.stride_ptr(), array.stride_ptr() + array.ndim()},
                     on_gpu ? std::optional(array.device_id()) : std::nullopt,
                     0, is_own);
}

// Few consumers can take a view that is read-only. DLPack counts strides in
// elements, which not every view can.
nb::object ToDlpack(const Array& array) {
  TensorView view = array.view;
  const int64_t width = SizeOf(view.dtype());
  if (!array.writable || view.data() == nullptr ||
      std::any_of(view.strides().begin(), view.strides().end(),
                  [width](int64_t stride) { return stride % width != 0; })) {
    view =
        ValueOf(WithoutGil([&] { return Tensor::CopyOf(view, view.gpu()); }));
  }
  const absl::InlinedVector<size_t, 4> shape(view.shape().begin(),
                                             view.shape().end());
  Strides strides = view.strides();
  for (int64_t& stride : strides) stride /= width;
  const nb::capsule owner(new TensorView(view), [](void* held) noexcept {
    delete static_cast<TensorView*>(held);
  });
  return nb::cast(
      nb::ndarray<nb::array_api>(
          const_cast<std::byte*>(view.data()), shape.size(), shape.data(),
          owner, strides.data(), DlpackTypeOf(view.dtype()),
          view.gpu() ? nb::device::cuda::value : nb::device::cpu::value,
          view.gpu() ? view.gpu()->index : 0),
      nb::rv_policy::reference);
}

}  // namespace

absl::Status NotWritable() {
  return absl::InvalidArgumentError("out cannot be written in place");
}

std::optional<DType> DTypeOf(nb::dlpack::dtype dtype) {
  for (int code = 1; code <= std::ssize(kDlpackCodes); ++code) {
    if (DlpackTypeOf(static_cast<DType>(code)) == dtype)
      return static_cast<DType>(code);
  }
  return std::nullopt;
}

bool IsOnHost(int device_type) {
  return device_type == nb::device::cpu::value ||
         device_type == nb::device::cuda_host::value;
}

absl::StatusOr<Tensor> Array::AsOutput() const {
  if (!view.status().ok()) return view.status();
  if (!writable) return NotWritable();
  return Tensor(const_cast<std::byte*>(view.data()), view.dtype(), view.shape(),
                view.strides(), std::make_shared<TensorView>(view))
      .On(view.gpu());
}

void BindTensors(nb::module_& module) {
  nb::dict codes;
  for (int dtype = 1; dtype <= std::ssize(kDlpackCodes); ++dtype) {
    codes[std::string(NameOf(static_cast<DType>(dtype))).c_str()] = dtype;
  }
  module.attr("DTYPES") = codes;

  nb::class_<Array>(module, "Tensor")
      .def_static("from_numpy", FromNumpy)
      .def_static("from_address", FromAddress, nb::arg(), nb::arg(), nb::arg(),
                  nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def_static("from_dlpack", FromDlpack)
      .def_static("refusing",
                  [](const std::string& reason) {
                    return Array{TensorView::Invalid(
                        absl::InvalidArgumentError(reason))};
                  })
      .def_prop_ro("dtype",
                   [](const Array& array) {
                     return static_cast<int>(array.view.dtype());
                   })
      .def_prop_ro(
          "on_gpu",
          [](const Array& array) { return array.view.gpu().has_value(); })
      .def("copy",
           [](const Array& array) {
             if (!array.view.status().ok()) return array;
             return Array{ValueOf(WithoutGil([&] {
               return Tensor::CopyOf(array.view, array.view.gpu());
             }))};
           })
      .def("to_host",
           [](const Array& array) {
             if (!array.view.gpu()) return array;
             return Array{ValueOf(
                 WithoutGil([&] { return Tensor::CopyOf(array.view); }))};
           })
      .def("to_numpy",
           [](const Array& array) {
             return ToNdarray(array.view, array.writable);
           })
      .def("to_dlpack", ToDlpack);
}

}  // namespace muster::python
