// The meeting of all replicas after a strategy's step has failed.

#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "muster/group.h"

namespace muster::client {

// How far a replica has come. An abort can reach some after others have gone
// on.
struct Progress {
  int64_t steps = 0;
  int64_t updates = 0;
};

// The first error that one process saw.
struct Failure {
  absl::Status error;
  // Whether a call had failed for another replica's departure by then. If so,
  // the error is likely a consequence, whatever the program has made of it.
  bool follows_loss = false;
};

struct FailureExchange {
  // What to tell the caller.
  absl::Status cause;
  // Why the strategy cannot go on, if it cannot.
  absl::Status obstacle;
};

FailureExchange ExchangeFailures(Group& control, const Failure& failure,
                                 const Progress& progress);

}  // namespace muster::client
