// The checks of `muster doctor` that concern other hosts: names, ports, and
// what the daemons say.

#ifndef MUSTER_CLIENT_CLI_DOCTOR_DOCTOR_NETWORK_H_
#define MUSTER_CLIENT_CLI_DOCTOR_DOCTOR_NETWORK_H_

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

#endif  // MUSTER_CLIENT_CLI_DOCTOR_DOCTOR_NETWORK_H_
