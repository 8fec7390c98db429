// Proves a schedule by running it on symbols: in place of numbers, each worker
// holds the set of workers whose parts are in its value. Pure functions.

#pragma once

#include <string>

#include "absl/types/span.h"
#include "collectives/plan/schedule.h"

namespace muster::collectives {

// The first flaw, or nothing if all of this holds, for up to 63 workers:
//   - each destination ends with every part of its block, exactly once;
//   - within a round, no value is both read and written, and none that is
//     replaced is written a second time;
//   - only whole values are copied, and never to a worker that has one.
std::string CheckSchedule(int workers, absl::Span<const Route> routes,
                          const Schedule& schedule);

// The same for the roles that the executor runs: the senders' roles must hold
// just the schedule's transfers, and so must the receivers'.
std::string CheckRoles(int workers, int blocks, const Schedule& schedule);

}  // namespace muster::collectives
