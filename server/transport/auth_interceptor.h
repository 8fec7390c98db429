// Applies the authenticator and the receive limit to the calls that gRPC's own
// threads serve: status, health and reflection.

#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/transport/receive_limit.h"

namespace grpc {
class ServerBuilder;
class ServerContextBase;
}  // namespace grpc

namespace muster::server {

// The watch is null for a call through the Unix socket.
using WatchOrRefusal = absl::StatusOr<std::unique_ptr<ReceiveLimit::Watch>>;

// Has `admit` see each call, on any thread, and ends one that it refuses before
// the handler can read or write. gRPC reads the request of a unary method even
// earlier, so such a method must be served as a stream. The caller must admit
// the `exempt` methods itself; their messages are spared the interceptor.
void AddAuthInterceptor(
    grpc::ServerBuilder& builder, std::vector<std::string> exempt,
    std::function<WatchOrRefusal(grpc::ServerContextBase&)> admit);

}  // namespace muster::server
