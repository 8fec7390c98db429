// The sockets of a daemon's TCP port.
//
// gRPC does not listen there itself. It would not say why it cannot or who has
// connected, and 1.51 never accepts again once it has run out of descriptors.

#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "cluster/spec/address.h"
#include "proto/shm/unique_fd.h"

namespace muster::server {

// A listening socket, which does not block, for each IP address of the host in
// `address`. Either wildcard stands for both IPv4 and IPv6. Connections end
// once their data has gone unacknowledged for `timeout_ms`. ALREADY_EXISTS if
// the port is taken.
absl::StatusOr<std::vector<proto::UniqueFd>> ListenOnTcp(
    const cluster::Address& address, int timeout_ms);

}  // namespace muster::server
