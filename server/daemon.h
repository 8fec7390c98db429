// musterd put together: the servers, the worker and its sessions, the resolver
// if it runs here, and the loop that turns them all.

#ifndef MUSTER_SERVER_DAEMON_H_
#define MUSTER_SERVER_DAEMON_H_

#include <sys/types.h>

#include <functional>
#include <string>

#include "absl/status/status.h"
#include "cluster/address.h"
#include "cluster/spec.h"

namespace muster::server {

struct DaemonConfig {
  cluster::ClusterSpec spec;
  // A place in spec.workers, or kResolverIndex for a resolver that runs alone.
  int index = 0;
  cluster::Devices devices = 1;
  cluster::Address listen;
  std::string socket;
  // If not 0, the daemon shuts down once this is no longer its parent.
  pid_t parent = 0;
  std::function<void()> on_ready;
};

// Serves until SIGTERM or SIGINT, and returns an error only if it cannot start.
// It must be called before the process has other threads.
absl::Status RunDaemon(const DaemonConfig& config);

}  // namespace muster::server

#endif  // MUSTER_SERVER_DAEMON_H_
