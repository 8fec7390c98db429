// A worker's Prometheus metrics, and the HTTP server that has them at /metrics.
// docs/monitoring.md lists them.
//
// Only the event loop's thread may call it. Scrapes read the registry on
// threads of their own, and never wait for the loop.

#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cluster/spec/address.h"
#include "server/worker/node.h"

namespace muster::server {

class Metrics {
 public:
  // Counts the worker's calls from now on. Both references must outlive it.
  static absl::StatusOr<std::unique_ptr<Metrics>> Serve(
      const cluster::Address& address, Node& node, const Traffic& traffic);

  virtual ~Metrics() = default;

  // Samples all that is not counted call by call.
  virtual void Tick(absl::Time now) = 0;
};

}  // namespace muster::server
