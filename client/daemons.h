// musterd processes that this process starts and owns: what LocalCluster,
// `muster run` and the tests have in common. Thread-compatible.
//
// The daemons watch this process and shut down when it ends. They get their
// cluster file through a descriptor and have abstract sockets, so even SIGKILL
// leaves nothing on disk.

#ifndef MUSTER_CLIENT_DAEMONS_H_
#define MUSTER_CLIENT_DAEMONS_H_

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cluster/spec.h"
#include "muster/options.h"

namespace muster::client {

struct DaemonOptions {
  // As in LocalClusterOptions.
  std::vector<int> devices = {1};
  std::string daemon;
  // Runs the resolver as a process of its own, so that any worker may be lost.
  bool separate_resolver = false;
  // The name, heartbeat timeout and tuning. Start fills in the addresses.
  cluster::ClusterSpec spec;
  // Added to every daemon's command line.
  std::vector<std::string> flags;
};

class Daemons {
 public:
  // In place of a worker's index: the separate resolver.
  static constexpr int kResolver = -1;

  // Starts a whole cluster on free loopback ports, which stay reserved for as
  // long as this object lasts. Returns once every daemon listens.
  static absl::StatusOr<std::unique_ptr<Daemons>> Start(DaemonOptions options);

  // Ends the daemons by SIGTERM or, if they are stuck, by SIGKILL.
  ~Daemons();

  const cluster::ClusterSpec& spec() const;
  // The number of devices in all.
  int size() const;
  int WorkerOf(int rank) const;
  ConnectOptions OptionsFor(int rank) const;

  pid_t pid(int worker) const;
  // The daemon's wait status if it has ended. Never blocks.
  std::optional<int> Poll(int worker);
  // Kills the daemon if it still runs, and starts another at the same address.
  absl::Status Restart(int worker);
};

}  // namespace muster::client

#endif  // MUSTER_CLIENT_DAEMONS_H_
