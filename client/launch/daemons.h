// musterd processes that this process starts and owns: what LocalCluster,
// `muster run` and the tests have in common. Thread-compatible.
//
// The daemons watch this process and shut down when it ends. They get their
// cluster file through a descriptor and have abstract sockets, so even SIGKILL
// leaves nothing on disk.

#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/os/process.h"
#include "cluster/security/credentials.h"
#include "cluster/spec/address.h"
#include "cluster/spec/spec.h"
#include "muster/options.h"
#include "proto/shm/unique_fd.h"

namespace muster::client {

struct DaemonOptions {
  // Of each worker.
  std::vector<cluster::Devices> devices = {1};
  // As in LocalClusterOptions.
  std::string daemon;
  // Runs the resolver as a process of its own, so that any worker may be lost.
  bool separate_resolver = false;
  // The name, heartbeat timeout and tuning. Start fills in the addresses.
  cluster::ClusterSpec spec;
  // Beside any that the environment gives.
  cluster::Credentials credentials;
  // Added to every daemon's command line.
  std::vector<std::string> flags;
};

// A free loopback port. While `socket` is open the system gives it to nobody
// else, but a server that sets SO_REUSEADDR can listen on it.
struct ReservedPort {
  static absl::StatusOr<ReservedPort> Create();

  cluster::Address address;
  proto::UniqueFd socket;
};

// Binds as a daemon would, and lets go at once. Returns 0 or an errno. `flags`
// are getaddrinfo's.
int TryToBind(const cluster::Address& address, int flags = 0);

// The path of musterd, as LocalClusterOptions describes it.
std::string FindDaemon();
// As Process::Start, with advice if there is no such program.
absl::StatusOr<Process> StartDaemon(const ProcessOptions& options);

class Daemons {
 public:
  // In place of a worker's index: the separate resolver.
  static constexpr int kResolver = -1;

  // Starts a whole cluster on free loopback ports, which stay reserved for as
  // long as this object lasts. Returns once every daemon listens.
  static absl::StatusOr<std::unique_ptr<Daemons>> Start(DaemonOptions options);

  // Starts only `worker` of `options.spec`, at the address given there and with
  // `options.spec.devices`. Sizes and ranks below then count no others.
  static absl::StatusOr<std::unique_ptr<Daemons>> StartOne(
      DaemonOptions options, int worker);

  // Ends the daemons by SIGTERM or, if they are stuck, by SIGKILL.
  ~Daemons();

  const cluster::ClusterSpec& spec() const { return options_.spec; }
  const cluster::Credentials& credentials() const {
    return options_.credentials;
  }
  // The number of devices in all.
  int size() const;
  int WorkerOf(int rank) const;
  const cluster::Devices& DevicesOf(int worker) const {
    return options_.devices[worker];
  }
  // Its place among the devices of its worker.
  int SlotOf(int rank) const;
  ConnectOptions OptionsFor(int rank) const;

  // The daemons that run here: workers' indices, and perhaps kResolver.
  std::vector<int> started() const;
  // "worker:1" or "resolver".
  std::string TaskOf(int worker) const;
  pid_t pid(int worker) const;
  // The daemon's wait status if it has ended. Never blocks.
  std::optional<int> Poll(int worker);
  // Kills the daemon if it still runs, and starts another at the same address.
  absl::Status Restart(int worker);

 private:
  explicit Daemons(DaemonOptions options) : options_(std::move(options)) {}

  // Starts the daemons all at once, and waits until each listens.
  absl::Status Launch(const std::vector<int>& workers);
  absl::StatusOr<Process> Spawn(int worker, int ready_fd) const;

  DaemonOptions options_;
  std::vector<ReservedPort> ports_;
  std::map<int, Process> processes_;
};

}  // namespace muster::client
