// How a replica finds its daemon, and the quickest channel to it.

#ifndef MUSTER_CLIENT_CONNECT_H_
#define MUSTER_CLIENT_CONNECT_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/session.h"
#include "cluster/environment.h"
#include "cluster/spec.h"
#include "muster/options.h"
#include "muster/v1/status.pb.h"

namespace muster::client {

// How long to wait for a daemon that may still be starting, and for a device
// whose last replica's end the daemon may not have noticed yet.
inline constexpr absl::Duration kDaemonPatience = absl::Seconds(10);
inline constexpr absl::Duration kDevicePatience = absl::Seconds(1);
inline constexpr absl::Duration kRetryPeriod = absl::Milliseconds(50);

// As Group::Connect.
absl::StatusOr<std::shared_ptr<Session>> Connect(const ConnectOptions& given);

// What the worker at `address` knows. It has as long to start as with Connect.
absl::StatusOr<v1::WorkerStatus> FindWorker(
    const std::string& address, absl::Duration timeout,
    const cluster::Environment& environment =
        cluster::Environment::OfThisProcess());

// The same, at a port that this process would have started a daemon on. Nobody
// has vouched for whoever holds that, so a stranger there is UNAUTHENTICATED.
absl::StatusOr<v1::WorkerStatus> FindOwnWorker(
    const std::string& address, absl::Duration timeout,
    const cluster::Environment& environment, const cluster::Security& file);

}  // namespace muster::client

#endif  // MUSTER_CLIENT_CONNECT_H_
