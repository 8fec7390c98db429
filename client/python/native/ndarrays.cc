#include "client/python/native/ndarrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define NPY_TARGET_VERSION NPY_1_23_API_VERSION
#include <numpy/arrayobject.h>

#include <array>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace muster::python {
namespace {

// Indexed by DType, from 1.
constexpr std::array kNumpyTypes = {
    NPY_BOOL,   NPY_INT8,    NPY_INT16,   NPY_INT32,     NPY_INT64,
    NPY_UINT8,  NPY_UINT16,  NPY_UINT32,  NPY_UINT64,    NPY_FLOAT16,
    NPY_UINT16, NPY_FLOAT32, NPY_FLOAT64, NPY_COMPLEX64, NPY_COMPLEX128,
    NPY_UINT8,  NPY_UINT8,   NPY_UINT8,   NPY_UINT8,     NPY_UINT8};

PyArrayObject* Unwrap(nb::handle ndarray) {
  return reinterpret_cast<PyArrayObject*>(ndarray.ptr());
}

// Nothing unless the object is a plain ndarray: one of no subclass, with one of
// NumPy's own dtypes in the machine's byte order.
std::optional<DType> PlainTypeOf(nb::handle object) {
  if (!PyArray_CheckExact(object.ptr()) ||
      PyArray_ISBYTESWAPPED(Unwrap(object)))
    return std::nullopt;
  for (size_t i = 0; i < kNumpyTypes.size(); ++i) {
    if (kNumpyTypes[i] == PyArray_TYPE(Unwrap(object)))
      return static_cast<DType>(i + 1);
  }
  return std::nullopt;
}

Tensor Wrap(PyArrayObject* array, DType dtype,
            std::shared_ptr<const void> owner) {
  const int rank = PyArray_NDIM(array);
  return {PyArray_DATA(array), dtype,
          Shape(PyArray_DIMS(array), PyArray_DIMS(array) + rank),
          Strides(PyArray_STRIDES(array), PyArray_STRIDES(array) + rank),
          std::move(owner)};
}

// An Array for a plain ndarray, Arrays for a list or a tuple of them, and
// otherwise None.
nb::object FromPlainNdarrays(nb::handle object) {
  if (const std::optional<DType> dtype = PlainTypeOf(object))
    return nb::cast(FromNdarray(object, *dtype));
  if (!(PyList_CheckExact(object.ptr()) || PyTuple_CheckExact(object.ptr())) ||
      nb::len(object) == 0 || !PlainTypeOf(object[0])) {
    return nb::none();
  }
  // The list may change before the call ends.
  const nb::tuple items(object);
  const std::shared_ptr<const void> owner = Keep(items);
  const auto tensors = std::make_shared<std::vector<Tensor>>();
  Arrays arrays{tensors};
  tensors->reserve(items.size());
  for (const nb::handle item : items) {
    const std::optional<DType> dtype = PlainTypeOf(item);
    if (!dtype) return nb::none();
    tensors->push_back(Wrap(Unwrap(item), *dtype, owner));
    arrays.writable &= PyArray_ISWRITEABLE(Unwrap(item));
  }
  return nb::cast(std::move(arrays));
}

// The base of an ndarray, which keeps its memory alive. NumPy asks a base for a
// buffer only to learn whether its array may be made writable again.
struct Base {
  static int GetBuffer(PyObject* self, Py_buffer* buffer, int flags) {
    Base& base = *nb::inst_ptr<Base>(self);
    return PyBuffer_FillInfo(buffer, self, &base, 0, base.writable ? 0 : 1,
                             flags);
  }

  TensorView view;
  bool writable = false;
};

}  // namespace

void BindNdarrays(nb::module_& module) {
  if (_import_array() < 0) throw nb::python_error();
  static const std::array<PyType_Slot, 2> kSlots = {
      {{Py_bf_getbuffer, reinterpret_cast<void*>(Base::GetBuffer)}, {}}};
  const nb::class_<Base> base(module, "_Base", nb::type_slots(kSlots.data()));
  const nb::class_<Arrays> arrays(module, "Tensors");
  module.def("from_plain_numpy", FromPlainNdarrays, nb::arg().none());
}

Array FromNdarray(nb::handle ndarray, DType dtype) {
  if (!PyArray_Check(ndarray.ptr()) ||
      PyArray_ITEMSIZE(Unwrap(ndarray)) != SizeOf(dtype)) {
    throw nb::type_error("this is no ndarray of that dtype");
  }
  return {Wrap(Unwrap(ndarray), dtype, Keep(ndarray)),
          PyArray_ISWRITEABLE(Unwrap(ndarray)) != 0};
}

nb::object ToNdarray(const TensorView& view, bool writable) {
  if (view.gpu()) throw nb::type_error("NumPy cannot hold a tensor on a GPU");
  const nb::object owner = nb::cast(Base{view, writable});
  // Given no data, NumPy allocates it, and reads the flags otherwise.
  const bool borrows = view.data() != nullptr;
  nb::object array = nb::steal(PyArray_New(
      &PyArray_Type, static_cast<int>(view.shape().size()), view.shape().data(),
      kNumpyTypes.at(static_cast<size_t>(view.dtype()) - 1),
      borrows ? view.strides().data() : nullptr,
      const_cast<std::byte*>(view.data()), 0,
      borrows && writable ? NPY_ARRAY_WRITEABLE : 0, nullptr));
  if (!array.is_valid() ||
      (borrows &&
       PyArray_SetBaseObject(Unwrap(array), owner.inc_ref().ptr()) != 0)) {
    throw nb::python_error();
  }
  return array;
}

}  // namespace muster::python
