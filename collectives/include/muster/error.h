// What a failed call's status holds besides its code and text.
//
//   INVALID_ARGUMENT    replicas disagree, or an argument is bad.  Usable.
//   UNIMPLEMENTED       not supported.                             Usable.
//   RESOURCE_EXHAUSTED  past a stated limit.                       Usable.
//   UNAVAILABLE         a replica or daemon died, froze or left.   Broken.
//   DEADLINE_EXCEEDED   a live replica never came.                 Broken.
//   CANCELLED           a replica cancelled or aborted.            Broken.
//
// The last column is the group's state. A broken group fails every call until
// its replicas call Group::Reform. docs/failures.md has the details.

#pragma once

#include <vector>

#include "absl/status/status.h"

namespace muster {

// The ranks at fault, in rising order: the absent, the dead, those whose own
// argument is bad, or else those outside the largest set that agrees. Empty if
// the error is no rank's fault.
std::vector<int> RanksAtFault(const absl::Status& status);

}  // namespace muster
