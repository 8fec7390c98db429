// Where a daemon is, as users spell it: "host:port" or "unix:PATH".

#ifndef MUSTER_CLIENT_DAEMON_ADDRESS_H_
#define MUSTER_CLIENT_DAEMON_ADDRESS_H_

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/fork_guard.h"
#include "cluster/address.h"

namespace grpc {
class Channel;
}  // namespace grpc

namespace muster::client {

struct DaemonAddress {
  static absl::StatusOr<DaemonAddress> Parse(absl::string_view text);

  // A connection of its own, which no proxy setting diverts.
  std::shared_ptr<grpc::Channel> Dial() const;
  // The same in two steps, for a connection that forked children must not keep
  // open. Connect returns null if it fails.
  std::unique_ptr<PrivateSocket> Connect() const;
  static std::shared_ptr<grpc::Channel> Adopt(PrivateSocket& socket);

  std::string grpc_target;
  // Where the daemon's Unix socket is, if it is on this host and has the usual
  // one.
  std::string socket;
  std::optional<cluster::Address> tcp;
};

}  // namespace muster::client

#endif  // MUSTER_CLIENT_DAEMON_ADDRESS_H_
