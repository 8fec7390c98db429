// The parts of muster._native beside tensors and calls. _native.pyi has their
// Python signatures.

#pragma once

#include <memory>

#include "client/python/native/gil.h"
#include "muster/group.h"

namespace muster::python {

// muster._native.Group. Whoever waits on the group holds a copy of the pointer.
struct GroupHandle {
  // It throws once a replica's group has been taken back.
  std::shared_ptr<Group> Get() const;

  std::shared_ptr<Group> group;
};

void BindGroups(nb::module_& module);
void BindChecks(nb::module_& module);
void BindStrategies(nb::module_& module);
void BindOverlaps(nb::module_& module);
void BindSignals(nb::module_& module);

}  // namespace muster::python
