// musterd put together: the servers, the worker and its sessions, the resolver
// if it runs here, and the loop that turns them all.

#pragma once

#include "absl/status/status.h"
#include "server/daemon/configuration.h"
#include "server/daemon/lifetime.h"

namespace muster::server {

// Serves for as long as its lifetime lasts, and returns an error only if it
// cannot take its place in the cluster. The process must not have started a
// thread.
absl::Status RunDaemon(const DaemonConfig& config, Lifetime& lifetime);

}  // namespace muster::server
