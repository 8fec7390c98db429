// muster._native.Tensor: a view of an array's memory, or a result that is yet
// to become an array. It needs the GIL.

#pragma once

#include <nanobind/ndarray.h>

#include <memory>
#include <optional>
#include <vector>

#include "client/python/native/gil.h"
#include "muster/tensor.h"

namespace muster::python {

struct Array {
  // An error unless it is writable.
  absl::StatusOr<Tensor> AsOutput() const;

  TensorView view;
  bool writable = true;
};

// muster._native.Tensors: the same for a whole list of arrays on the host.
struct Arrays {
  std::shared_ptr<const std::vector<Tensor>> tensors;
  bool writable = true;
};

absl::Status NotWritable();

// Of DLPack's codes.
std::optional<DType> DTypeOf(nb::dlpack::dtype dtype);
bool IsOnHost(int device_type);

void BindTensors(nb::module_& module);

}  // namespace muster::python
