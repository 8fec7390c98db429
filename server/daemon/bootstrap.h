// How a daemon learns its cluster's workers and its own place among them, when
// the launcher lists no hosts: it enrolls with the daemon of the launcher's
// rank 0, which keeps the list.
//
// Only the event loop's thread may call it.

#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cluster/spec/spec.h"
#include "server/daemon/configuration.h"
#include "server/peer/enrollment.h"

namespace muster::server {

class Bootstrap {
 public:
  struct Events {
    std::function<void(const std::string& why)> waiting;
    // It comes again if the first daemon restarts.
    std::function<void(std::vector<cluster::WorkerSpec> workers, int self)>
        listed;
  };

  // `config` has a launch, and must outlive it.
  Bootstrap(EventLoop& loop, const DaemonConfig& config, Events events);

  // Takes a stream of the Enroll method.
  void Accept(Stream stream);
  void Tick();

  // What the list waits for.
  const std::string& awaited() const { return awaited_; }
  // The IP address at which the first worker has answered.
  const cluster::Address& first_worker() const { return client_->reached(); }

 private:
  void OnListed(const std::vector<cluster::Address>& addresses, int self) const;

  EventLoop& loop_;
  const DaemonConfig& config_;
  const Events events_;
  std::string awaited_ = "this daemon has yet to enroll";
  std::optional<EnrollmentServer> server_;
  std::optional<EnrollmentClient> client_;
};

// The error for an Enroll that has reached any other daemon.
absl::Status NotTheFirstDaemon();

}  // namespace muster::server
