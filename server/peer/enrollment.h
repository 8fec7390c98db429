// Both ends of the Resolver service's Enroll, by which workers find each other
// when the launcher lists no hosts. Only the event loop's thread may call them.

#pragma once

#include <functional>
#include <list>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "cluster/resolver/registry.h"
#include "cluster/security/credentials.h"
#include "server/loop/event_loop.h"
#include "server/transport/dialer.h"
#include "server/transport/stream.h"

namespace muster::server {

// The first worker's end.
class EnrollmentServer {
 public:
  explicit EnrollmentServer(cluster::Registry registry);
  ~EnrollmentServer();

  void Accept(Stream stream);
  // Tells the workers what has changed.
  // It sends heartbeats too, since a link to the same address would take this
  // connection's silence for its own.
  void Tick(absl::Time now, absl::Duration heartbeat_interval);

 private:
  class PendingWorker;

  cluster::Registry registry_;
  std::list<PendingWorker> pending_;
  absl::Time next_heartbeat_ = absl::InfinitePast();
};

// Every worker's end. It stays enrolled, so that a first worker that restarts
// learns the list again.
class EnrollmentClient final : private Stream::Handler {
 public:
  struct Events {
    std::function<void(const std::string& why)> waiting;
    // All workers, in rank order, and this one's place. It may come again.
    std::function<void(const std::vector<cluster::Address>&, int self)> listed;
  };

  // `credentials` must outlive it. Unless the enrollment's address has a host,
  // the worker is listed at the one that it is seen to call from.
  EnrollmentClient(EventLoop& loop, const cluster::Credentials& credentials,
                   const cluster::Address& first,
                   cluster::Enrollment enrollment, Events events);

  void Tick();
  // The IP address at which the first worker has answered.
  const cluster::Address& reached() const { return dialer_.dialled(); }

 private:
  void OnMessage(const collectives::Bytes& message) override;
  void OnClosed(const absl::Status& status) override;

  const cluster::Address first_;
  const cluster::Enrollment enrollment_;
  const Events events_;
  Dialer dialer_;
  Stream stream_;
  bool answered_ = false;
};

}  // namespace muster::server
