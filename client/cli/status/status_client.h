// Finds the daemons that a command's flags or the environment name, and asks
// them what they know. Thread-compatible.

#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/cli/base/commands.h"
#include "client/cli/status/cluster_state.h"
#include "cluster/security/credentials.h"
#include "muster/v1/status.pb.h"

namespace muster::cli {

inline constexpr char kNoDaemons[] =
    "No daemon of yours runs on this host. Name one elsewhere with --cluster "
    "FILE, --address HOST:PORT or MUSTER_ADDRESS.";

// Keeps gRPC from logging each handshake that fails, for a command that gives
// the cause itself. Call it before any daemon is asked.
void SilenceGrpcLog();

class StatusClient {
 public:
  static absl::StatusOr<StatusClient> Create(const StatusFlags& flags);

  // Asks the daemons, and then the others that their answers name, through a
  // worker on this host if there is one. It remembers those, so the first may
  // be lost by the next time. Empty if nothing names a daemon, and none of this
  // user's runs on this host.
  std::vector<ClusterState> Ask(const v1::StatusRequest& request = {},
                                absl::Duration timeout = absl::Seconds(1));

  // Whether any daemon answered the last time.
  bool answered() const { return answered_; }

 private:
  StatusClient() = default;

  void AskEach(absl::Span<Answer> daemons, const v1::StatusRequest& request,
               absl::Duration timeout) const;

  // Adds the answers of the rest of each cluster.
  void AskOthers(std::vector<Answer>& daemons, const v1::StatusRequest& request,
                 absl::Duration timeout);

  std::vector<Answer> named_;
  std::map<std::string, std::string> learnt_;  // Tasks, by address.
  // An error matters only to a daemon that must be asked over TCP.
  absl::StatusOr<cluster::Credentials> credentials_;
  bool local_ = false;
  bool answered_ = false;
};

}  // namespace muster::cli
