// On which of its host's networks a daemon is to be reached.

#pragma once

#include "absl/status/status.h"
#include "cluster/spec/environment.h"
#include "server/daemon/configuration.h"

namespace muster::server {

// Fills in the contact of a configuration that has its place, its address to
// listen on and its credentials. Unless that address `was_given`, it may widen.
absl::Status ChooseOwnAddresses(const cluster::Environment& environment,
                                bool was_given, DaemonConfig& config);

}  // namespace muster::server
