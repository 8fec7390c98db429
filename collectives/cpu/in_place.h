// Runs a pass of a group on one worker whose tensors all lie in memory that the
// daemon has mapped. Nothing has to be asked for or waited for, so each piece
// of the inputs is read once and written to every output while it is in the
// cache, and the cores on which the replicas wait share the pieces out.

#pragma once

#include <cstdint>
#include <optional>

#include "collectives/agreement/group_view.h"
#include "collectives/cpu/thread_pool.h"
#include "collectives/engine/call.h"
#include "collectives/plan/plan.h"

namespace muster::collectives {

// How many units of each block to run at once, if the pass can run in place.
// The call's buffers have heard Begin.
std::optional<int64_t> InPlaceLength(const GroupView& view, const Call& call,
                                     const Pass& pass);

// Runs the units [begin, end) of each block, as far as it has them.
void RunInPlace(const GroupView& view, const Call& call, const Pass& pass,
                int64_t begin, int64_t end, ThreadPool& pool);

}  // namespace muster::collectives
