// The checks of `muster doctor` on the links between running daemons, from what
// the daemons say of them.

#pragma once

#include "client/cli/doctor/findings.h"
#include "client/cli/status/cluster_state.h"
#include "cluster/discovery/discovery.h"

namespace muster::cli {

// A link to a daemon that has not answered is no finding of its own.
void CheckLinks(const ClusterState& cluster, Findings& findings);

// The same for the jobs that this user has running on this host, for when no
// list of workers says where their daemons are.
void CheckRunningJobs(const cluster::ClusterFlags& flags, Findings& findings);

}  // namespace muster::cli
