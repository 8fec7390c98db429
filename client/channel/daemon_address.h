// Where a daemon is, as users spell it: "host:port" or "unix:PATH".

#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/os/fork_guard.h"
#include "cluster/security/credentials.h"
#include "cluster/spec/address.h"

namespace grpc {
class Channel;
class ClientContext;
}  // namespace grpc

namespace muster::client {

struct DaemonAddress {
  // A channel, and the sockets under it, which forked children close.
  struct Connection {
    std::vector<std::unique_ptr<PrivateSocket>> sockets;
    std::shared_ptr<grpc::Channel> channel;
  };

  static absl::StatusOr<DaemonAddress> Parse(absl::string_view text);

  // A connection of its own, which no proxy setting diverts.
  std::shared_ptr<grpc::Channel> Dial() const;
  // The same, for a connection that forked children must not keep open. The
  // channel is null if it fails.
  Connection Connect() const;
  // Every call needs this.
  void Authorize(grpc::ClientContext& call) const;

  // After a failure to connect: the reason, if the daemon is there but it or
  // this process will not have the other. It may take a second.
  absl::Status FindRefusal(const absl::Status& failure) const;

  std::string grpc_target;
  // Where the daemon's Unix socket is, if it is on this host and has the usual
  // one.
  std::string socket;
  std::optional<cluster::Address> tcp;
  // A Unix socket needs none.
  cluster::Credentials credentials;
};

// The Unix socket of the daemon at `address`, if that is this user's own and on
// this host. Otherwise `address`.
std::string NearestWayTo(const std::string& address);

}  // namespace muster::client
