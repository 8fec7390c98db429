// The SDK's rules for tensors that share memory, for callers that fill outputs
// themselves.

#include "client/memory/overlaps.h"

#include <nanobind/stl/vector.h>

#include <vector>

#include "client/memory/footprint.h"
#include "client/python/native/bindings.h"
#include "client/python/native/status.h"
#include "client/python/native/tensors.h"

namespace muster::python {
namespace {

bool ArraysOverlap(const Array& a, const Array& b) {
  return client::Footprint(absl::MakeConstSpan(&a.view, 1))
      .Meets(client::Footprint(absl::MakeConstSpan(&b.view, 1)));
}

// Whether they may be written is for the caller to know.
void CheckArraysAsOutputs(const std::vector<Array>& arrays) {
  std::vector<Tensor> outputs;
  outputs.reserve(arrays.size());
  for (const Array& array : arrays)
    outputs.push_back(ValueOf(Array{array.view}.AsOutput()));
  Check(client::CheckOutputs(outputs));
}

}  // namespace

void BindOverlaps(nb::module_& module) {
  module.def("overlap", ArraysOverlap);
  module.def("check_outputs", CheckArraysAsOutputs);
}

}  // namespace muster::python
