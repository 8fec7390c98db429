// PyTorch's ordinary tensors on the host, read through DLPack's table of C
// functions, since a list may hold thousands. It links nothing of PyTorch's.
// Whatever it passes over, _tensors.py reads, or explains.

#ifndef MUSTER_CLIENT_PYTHON_NATIVE_TORCH_TENSORS_H_
#define MUSTER_CLIENT_PYTHON_NATIVE_TORCH_TENSORS_H_

#include "client/python/native/gil.h"

namespace muster::python {

void BindTorchTensors(nb::module_& module);

}  // namespace muster::python

#endif  // MUSTER_CLIENT_PYTHON_NATIVE_TORCH_TENSORS_H_
