// A process's end of proto/shm/lease.h: starts the daemon of a name unless it
// runs already, and keeps it running. Thread-safe.

#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/os/process.h"

namespace muster::client {

struct LeaseTerms {
  // An abstract socket name.
  std::string name;
  // Whether this process knows enough to start the daemon.
  bool may_start = true;
  // If set, it says whether somebody else's daemon is in the place of this one.
  // It is asked only while no daemon has `name`.
  std::function<bool()> is_forestalled;
  absl::Duration timeout;
  bool lasts_for_process = true;
};

struct Tenancy {
  // The name of the daemon's Unix socket, or empty if it is forestalled.
  std::string socket;
  // Null if the lease lasts as long as the process.
  std::shared_ptr<void> lease;
};

// Returns once the daemon takes replicas. `start` hands the daemon the socket
// that it is given.
absl::StatusOr<Tenancy> TakeLease(
    const LeaseTerms& terms,
    absl::FunctionRef<absl::StatusOr<Process>(int listener)> start);

}  // namespace muster::client
