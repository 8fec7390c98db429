// Decides whether a gRPC call may proceed. Thread-safe.
//
// The TLS handshake proves that the caller holds its certificate's key, and no
// more. The certificate is verified here, call by call, since a handshake that
// fails tells neither side why.

#ifndef MUSTER_SERVER_GATE_H_
#define MUSTER_SERVER_GATE_H_

#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "cluster/address.h"
#include "cluster/credentials.h"

namespace grpc {
class ServerBuilder;
class ServerContextBase;
}  // namespace grpc

namespace muster::server {

class Gate {
 public:
  explicit Gate(cluster::Credentials credentials)
      : credentials_(std::move(credentials)) {}

  // Adds the port, and ends each call that fails Check before its handler can
  // read or write. The caller must Check the `exempt` methods itself; their
  // messages are spared the interceptor. The gate must outlive the server.
  void Guard(grpc::ServerBuilder& builder, const cluster::Address& address,
             std::vector<std::string> exempt);

  // UNAUTHENTICATED, with the reason, which is also logged.
  absl::Status Check(const grpc::ServerContextBase& call);

 private:
  void LogRefusal(const std::string& peer, const absl::Status& refusal);

  const cluster::Credentials credentials_;

  std::mutex mutex_;
  // Both are guarded by mutex_. What has been logged since that time.
  absl::Time logged_since_ = absl::InfinitePast();
  std::set<std::string> logged_;
};

}  // namespace muster::server

#endif  // MUSTER_SERVER_GATE_H_
