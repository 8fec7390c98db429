// Tells a peer's silence from this process's own absence. One that was stopped,
// or starved of the processor, has heard nothing meanwhile through no fault of
// its peers, and must not give them up on waking. Thread-compatible.

#pragma once

#include <algorithm>
#include <chrono>
#include <optional>

#include "absl/time/time.h"

namespace muster::cluster {

// A time that setting the system's clock does not move. Only differences count.
inline absl::Time MonotonicNow() {
  return absl::UnixEpoch() +
         absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

// It is the same for all processes of a host, so that they can wake together.
inline absl::Time StartOfPeriod(absl::Time time, absl::Duration period) {
  return time - (time - absl::UnixEpoch()) % period;
}

class StallClock {
 public:
  // A gap between two calls of Advance counts for at most `longest_gap`.
  explicit StallClock(absl::Duration longest_gap) : longest_gap_(longest_gap) {}

  // Returns the time since the last call, in full.
  absl::Duration Advance(absl::Time now) {
    const absl::Duration gap = now - last_.value_or(now);
    last_ = now;
    awake_ += std::min(gap, longest_gap_);
    return gap;
  }

  // For how long this process has been running. Measure silences by it.
  absl::Duration awake() const { return awake_; }

 private:
  absl::Duration longest_gap_;
  std::optional<absl::Time> last_;
  absl::Duration awake_;
};

}  // namespace muster::cluster
