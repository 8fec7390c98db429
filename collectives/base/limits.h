// The stated limits on calls. docs/failures.md lists them for users.

#pragma once

#include <cstdint>

#include "absl/time/time.h"

namespace muster::collectives {

// NumPy's own limit.
inline constexpr int kMaxDimensions = 64;
inline constexpr int kMaxNameBytes = 1024;
inline constexpr int kMaxTensorsPerCall = 65536;
// Of one call's input, and of its output. Sums of such sizes over all the
// ranks of a group still fit 63 bits.
inline constexpr int64_t kMaxCallBytes = int64_t{1} << 44;
// Per replica and group: its unfinished calls, and the memory that a daemon
// holds for their descriptors and for inputs that came with them.
inline constexpr int kMaxCallsInFlight = 16384;
inline constexpr int64_t kMaxBytesInFlight = int64_t{128} << 20;
// Per worker: the subgroups that are open at once. Per replica and epoch: the
// different sets of ranks and names that it has ever made one of.
inline constexpr int kMaxSubgroups = 4096;
inline constexpr int kMaxSubgroupKinds = 1 << 20;
inline constexpr absl::Duration kDefaultTimeout = absl::Minutes(10);
// How many sites a session can have numbers for at once.
inline constexpr int kMaxSiteIds = 4096;
// Longer reasons given by a replica are cut to this.
inline constexpr int kMaxReasonBytes = 4096;

}  // namespace muster::collectives
