// Runs one copy of a command on each device of some daemons, and sees them to
// their end: it reports, restarts and stops them.

#pragma once

#include <string>

#include "client/cli/base/commands.h"
#include "client/launch/daemons.h"

namespace muster::cli {

// Where this host's replicas stand in the whole job.
struct Placement {
  int first_rank = 0;
  int world_size = 0;
  std::string master_port;
};

// Returns the job's exit status. Call it within RunWithReaper.
int RunReplicas(const RunFlags& flags, const Placement& placement,
                client::Daemons& daemons);

}  // namespace muster::cli
