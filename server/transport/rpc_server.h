// The daemon's gRPC server, and the event loop that its streams run on. One
// thread calls it, and polls that loop.

#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cluster/security/credentials.h"
#include "cluster/spec/address.h"
#include "proto/shm/unique_fd.h"
#include "server/loop/event_loop.h"
#include "server/transport/stream.h"

namespace muster::v1 {
class StatusRequest;
class WorkerStatus;
}  // namespace muster::v1

namespace muster::server {

class RpcServer {
 public:
  // All are called on the event loop's thread.
  struct Handlers {
    Stream::Acceptor session;
    Stream::Acceptor link;
    Stream::Acceptor registration;
    Stream::Acceptor enrollment;
    // It may reply later.
    std::function<void(const v1::StatusRequest&,
                       std::function<void(absl::StatusOr<v1::WorkerStatus>)>)>
        status;
  };

  // Listens on `address`, whose host is an IP address, or is ALREADY_EXISTS if
  // the port is taken. No handler sees a call over TCP that the credentials do
  // not admit. A connection is never closed for a silence that is shorter than
  // `heartbeat_timeout`.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(
      const cluster::Address& address, const cluster::Credentials& credentials,
      absl::Duration heartbeat_timeout, Handlers handlers);

  virtual ~RpcServer() = default;

  virtual EventLoop& loop() = 0;
  // As the loop's Poll, which it cuts short when the receive limit is due.
  virtual bool Poll(absl::Duration wait) = 0;
  virtual void Tick() = 0;
  // Serves a connection whose user has been checked, and asks no more of it.
  virtual void Adopt(proto::UniqueFd connection) = 0;
  // Makes health checks fail from now on.
  virtual void StopServing() = 0;

  // Ends all calls. Every Stream must have been dropped, and no handler is
  // called any more. Returns false if gRPC is stuck, as it is in a write to a
  // frozen peer; the server must then not be destroyed.
  virtual bool Shutdown() = 0;
};

}  // namespace muster::server
