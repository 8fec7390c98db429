// The shapes of a call's results, worked out from matching descriptors.

#pragma once

#include "absl/container/inlined_vector.h"
#include "collectives/agreement/agreement.h"
#include "collectives/agreement/descriptor.h"

namespace muster::collectives {

// As Agreement::outcomes. The outputs may be past the limits.
absl::InlinedVector<Outcome, 1> OutcomesOf(const Table& table, Path path);

}  // namespace muster::collectives
