// NumPy's arrays as tensors and back, by its C interface, since a list may hold
// thousands. All of it needs the GIL.

#pragma once

#include "client/python/native/gil.h"
#include "client/python/native/tensors.h"

namespace muster::python {

// Before any of the others.
void BindNdarrays(nb::module_& module);

// Of any ndarray whose bytes are to be read as `dtype`.
Array FromNdarray(nb::handle ndarray, DType dtype);

// A dtype that NumPy lacks becomes the unsigned integer of its size.
nb::object ToNdarray(const TensorView& view, bool writable);

}  // namespace muster::python
