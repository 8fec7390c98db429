// PyTorch's ordinary tensors on the host, read through DLPack's table of C
// functions, since a list may hold thousands. It links nothing of PyTorch's.
// Whatever it passes over, _tensors.py reads, or explains.

#pragma once

#include "client/python/native/gil.h"

namespace muster::python {

void BindTorchTensors(nb::module_& module);

}  // namespace muster::python
