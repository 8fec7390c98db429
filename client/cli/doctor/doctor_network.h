// The checks of `muster doctor` that concern other hosts: names, ports, and
// what the daemons say.

#pragma once

#include <optional>

#include "client/cli/doctor/findings.h"
#include "cluster/discovery/discovery.h"
#include "cluster/security/credentials.h"

namespace muster::cli {

// `self` is this host's place among the workers, if it has one. Without
// `credentials`, whose fault has been reported, no daemon is asked.
void CheckNetwork(const cluster::Discovery& found, std::optional<int> self,
                  const std::optional<cluster::Credentials>& credentials,
                  Findings& findings);

}  // namespace muster::cli
