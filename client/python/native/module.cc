// muster._native: the C++ SDK, as the Python package needs it.

#include <nanobind/stl/string.h>

#include <string>

#include "client/python/native/bindings.h"
#include "client/python/native/call.h"
#include "client/python/native/frames.h"
#include "client/python/native/ndarrays.h"
#include "client/python/native/status.h"
#include "client/python/native/tensors.h"
#include "client/python/native/torch_tensors.h"
#include "client/python/native/tree.h"
#include "cluster/host/interface.h"

NB_MODULE(_native, module) {  // NOLINT(readability-identifier-naming)
  // Threads that sleep through the interpreter's exit still hold objects.
  nanobind::set_leak_warnings(false);
  module.attr("VERSION") = MUSTER_VERSION;
  module.def("address_of_interface", [](const std::string& names) {
    return muster::python::ValueOf(muster::cluster::AddressOfInterface(names));
  });
  muster::python::BindTensors(module);
  muster::python::BindNdarrays(module);
  muster::python::BindTorchTensors(module);
  muster::python::BindTrees(module);
  muster::python::Call::Bind(module);
  muster::python::BindGroups(module);
  muster::python::BindChecks(module);
  muster::python::BindStrategies(module);
  muster::python::BindOverlaps(module);
  muster::python::BindFrames(module);
  muster::python::BindSignals(module);
}
