// What a replica asks of its daemon as it connects.

#pragma once

#include "absl/status/statusor.h"
#include "cluster/spec/environment.h"
#include "muster/options.h"
#include "muster/v1/worker.pb.h"

namespace muster::client {

// All but its timeout, and any device that a launcher has meant for it. What
// the options leave open comes from the environment.
absl::StatusOr<v1::Attach> MakeAttach(const ConnectOptions& options,
                                      const cluster::Environment& environment);

}  // namespace muster::client
