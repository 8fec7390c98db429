// Runs jobs on a simulated cluster, in one thread and with a fake clock.
//
// The workers and the resolver are the ones in musterd. Only what surrounds
// them is simulated: the network (wire.h), the daemon's event loop (daemon.h)
// and the clients (replica.h). audit.h judges the run. The same scenario always
// gives the same run.

#pragma once

#include <cstdint>
#include <ostream>
#include <string>

#include "tests/sim/audit.h"
#include "tests/sim/scenario.h"

namespace muster::sim {

struct Findings {
  // The first breach of the contract, at which the run stopped, or empty.
  std::string violation;
  int64_t messages = 0;
  Tally tally;  // Of the first job.
};

// Writes a line for each event to `trace`, unless that is null.
Findings Simulate(const Scenario& scenario, std::ostream* trace = nullptr);

}  // namespace muster::sim
