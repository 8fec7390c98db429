// Decides whether a gRPC call may proceed. Thread-safe, but for OnConnection.
//
// The TLS handshake proves that the caller holds its certificate's key, and no
// more. The certificate is verified here, call by call, since a handshake that
// fails tells neither side why. A stranger's connection is likewise taken, and
// its calls refused.

#pragma once

#include <memory>
#include <set>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "cluster/security/credentials.h"
#include "cluster/security/tcp_owners.h"
#include "collectives/base/mutex.h"
#include "server/transport/tcp_connections.h"

namespace grpc {
class ServerContextBase;
class ServerCredentials;
}  // namespace grpc

namespace muster::server {

class Authenticator {
 public:
  // `connections` must outlive it.
  Authenticator(cluster::Credentials credentials, TcpConnections& connections)
      : credentials_(std::move(credentials)), connections_(connections) {}

  // For the TCP port.
  std::shared_ptr<grpc::ServerCredentials> PortCredentials() const;

  // Finds out whose a new TCP connection is, and adds it to the others. Returns
  // false if it must be closed instead. Only one thread may call it.
  bool OnConnection(int socket);

  // UNAUTHENTICATED, with the reason, which is also logged.
  absl::Status Check(const grpc::ServerContextBase& call);

 private:
  bool ChecksUsers() const {
    return credentials_.empty() && credentials_.local_users.has_value();
  }
  void LogRefusal(const std::string& peer, const absl::Status& refusal);

  const cluster::Credentials credentials_;
  TcpConnections& connections_;
  const cluster::TcpOwners owners_;

  Mutex mutex_;
  // What has been logged since that time.
  absl::Time logged_since_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  std::set<std::string> logged_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace muster::server
