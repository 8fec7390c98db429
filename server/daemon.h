// musterd put together: the servers, the worker and its sessions, the resolver
// if it runs here, and the loop that turns them all.

#ifndef MUSTER_SERVER_DAEMON_H_
#define MUSTER_SERVER_DAEMON_H_

#include <sys/types.h>

#include <functional>

#include "absl/status/status.h"
#include "server/configuration.h"
#include "server/leases.h"

namespace muster::server {

// How those who start a daemon keep hold of it.
struct Ties {
  // If not 0, the daemon shuts down once this is no longer its parent.
  pid_t parent = 0;
  // If not null, it shuts down once these have ended, and for no signal.
  Leases* leases = nullptr;
  // Called once it takes replicas.
  std::function<void()> on_ready;
};

// Serves until SIGTERM or SIGINT, and returns an error only if it cannot take
// its place in the cluster. It must be called before the process has other
// threads.
absl::Status RunDaemon(const DaemonConfig& config, const Ties& ties);

}  // namespace muster::server

#endif  // MUSTER_SERVER_DAEMON_H_
