// The checks that a replica makes only on request, as they read its tensors or
// would refuse a sound program. Thread-safe.

#pragma once

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/session/call.h"

namespace muster::client {

struct ExtraChecks {
  // As MUSTER_CHECK lists them.
  static absl::StatusOr<ExtraChecks> OfEnvironment();

  // For a call whose turn at its tensors has come. An error is its refusal.
  absl::Status Apply(CallSpec& spec) const;

  bool finite = false;
  bool sites = false;
};

// For CheckEqual: describes the inputs, and puts digests in their place.
absl::Status ReplaceInputsByDigests(CallSpec& spec);

}  // namespace muster::client
