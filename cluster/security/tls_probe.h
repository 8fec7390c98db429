// Finds out why a connection to a daemon came to nothing. gRPC says only that a
// handshake failed, or that the socket closed. Thread-safe.

#pragma once

#include <optional>

#include "absl/status/status.h"
#include "cluster/security/credentials.h"
#include "cluster/spec/address.h"

namespace muster::cluster {

// Whether gRPC's error leaves it open that something answered.
bool MayBeTlsFault(const absl::Status& error);

// Starts a handshake, for a second at most once the name is resolved, and sends
// no secret. UNAUTHENTICATED, with the reason, if only one side has TLS or the
// daemon's certificate is not to be trusted. Otherwise OK, even if nothing
// answers.
absl::Status ProbeTls(const Address& address, const std::optional<Tls>& own);

}  // namespace muster::cluster
