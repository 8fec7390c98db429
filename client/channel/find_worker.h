// Finds out whether a worker answers at an address, and waits for one that is
// starting. Thread-safe.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cluster/security/credentials.h"
#include "cluster/spec/environment.h"
#include "cluster/spec/spec.h"
#include "muster/v1/status.pb.h"

namespace muster::client {

// How long to wait for a daemon that may still be starting, and for a device
// whose last replica's end the daemon may not have noticed yet.
inline constexpr absl::Duration kDaemonPatience = absl::Seconds(10);
inline constexpr absl::Duration kDevicePatience = absl::Seconds(2);
inline constexpr absl::Duration kRetryPeriod = absl::Milliseconds(50);

// Only TCP needs any, so only it is held up by a bad file.
absl::StatusOr<cluster::Credentials> CredentialsFor(
    const std::string& address, const cluster::Environment& environment);

// UNAVAILABLE if nothing answers.
absl::StatusOr<v1::WorkerStatus> AskWorker(
    const std::string& address, const cluster::Credentials& credentials,
    absl::Duration patience);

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
