// Runs a call whose inputs all came inline, in the roll call. Every worker
// works out the whole result by itself, so there is no second hop.

#pragma once

#include <cstdint>

#include "collectives/agreement/group_view.h"
#include "collectives/base/bytes.h"
#include "collectives/engine/call.h"
#include "collectives/plan/plan.h"

namespace muster::collectives {

// The output of `rank`, which has `size` bytes.
Bytes RunInline(const GroupView& view, const Call& call, const Plan& plan,
                int rank, int64_t size);

}  // namespace muster::collectives
