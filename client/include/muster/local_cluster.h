// Real daemons on this host, for tests and for jobs that need no other.
//
// They listen on free loopback ports, and end when the LocalCluster does or
// when this process does, however that happens. They leave no file behind. A
// token, which OptionsFor gives, keeps other users off the ports.

#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "muster/group.h"

namespace muster {

namespace client {
class Daemons;
}  // namespace client

struct LocalClusterOptions {
  // The number of CPU devices of each worker.
  std::vector<int> devices = {1};
  // The path of musterd. The default is MUSTER_DAEMON; then the one beside this
  // program; then the one that was built with this library; then PATH.
  std::string daemon;
  // In place of `devices`: each worker's by name, as in "gpu:0,gpu:1".
  std::vector<std::string> named_devices;
};

class LocalCluster {
 public:
  // Returns once every daemon listens, or with the reason why one does not.
  static absl::StatusOr<LocalCluster> Start(
      const LocalClusterOptions& options = {});

  LocalCluster(LocalCluster&&) noexcept;
  LocalCluster& operator=(LocalCluster&&) noexcept;
  // Lets the daemons finish what they owe each other, and waits for them.
  ~LocalCluster();

  // The number of devices in all.
  int size() const;

  // How the replica of `rank` connects, from this process or another.
  ConnectOptions OptionsFor(int rank) const;

  // Runs `replica` once for each device, each on a thread and a connection of
  // its own, and waits for all. A replica that returns leaves the group, so
  // none is left waiting. Returns the error that came first.
  absl::Status Run(const std::function<absl::Status(Group&)>& replica) const;

 private:
  explicit LocalCluster(std::unique_ptr<client::Daemons> daemons);

  std::unique_ptr<client::Daemons> daemons_;
};

}  // namespace muster
