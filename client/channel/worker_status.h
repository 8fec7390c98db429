// Asks daemons what they know. Thread-safe.

#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "cluster/security/credentials.h"
#include "muster/v1/status.pb.h"

namespace muster::client {

// Asks all at once, and waits at most `timeout` for their names to resolve, and
// as long for their answers. An address is "host:port" or "unix:PATH". A daemon
// that is not there is UNAVAILABLE at once. One that is there, and refuses or
// is not to be trusted, is UNAUTHENTICATED or PERMISSION_DENIED, which may take
// a second more to find out.
std::vector<absl::StatusOr<v1::WorkerStatus>> GetWorkerStatus(
    absl::Span<const std::string> addresses, absl::Duration timeout,
    const cluster::Credentials& credentials = {},
    const v1::StatusRequest& request = {});

}  // namespace muster::client
