// Statuses that wait for the stacks of the worker's replicas.
//
// Only the event loop's thread may call it.

#pragma once

#include <functional>
#include <list>

#include "absl/time/time.h"
#include "muster/v1/status.pb.h"
#include "server/worker/stack_collector.h"

namespace muster::server {

class StackRequests {
 public:
  using Done = std::function<void(v1::WorkerStatus)>;

  // `stacks` must outlive it.
  explicit StackRequests(StackCollector& stacks) : stacks_(stacks) {}

  // Asks the replicas, and gives `done` the status with their stacks once all
  // have answered or had the time to. Any stacks that it has already stay.
  void Add(v1::WorkerStatus status, Done done, absl::Time now);
  // Gives a status the stacks that have come since then.
  void AddKnown(absl::Time since, absl::Time now,
                v1::WorkerStatus& status) const;
  void Tick(absl::Time now);

 private:
  struct Request {
    v1::WorkerStatus status;
    Done done;
    absl::Time asked;
  };

  bool Complete(Request& request, absl::Time now) const;

  StackCollector& stacks_;
  std::list<Request> requests_;
};

}  // namespace muster::server
