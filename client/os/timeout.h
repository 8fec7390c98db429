// Timeouts, as flags and the environment spell them.

#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace muster::client {

// "30s", "2m" or a number of seconds. The error starts with `origin`.
absl::StatusOr<absl::Duration> ParseTimeout(absl::string_view text,
                                            absl::string_view origin);

// MUSTER_TIMEOUT, or 10 minutes.
absl::StatusOr<absl::Duration> DefaultTimeout();

// `given`, or else the default. An error unless that is positive.
absl::StatusOr<absl::Duration> TimeoutOrDefault(
    std::optional<absl::Duration> given);

}  // namespace muster::client
