// How much of the host's processors this process may use. A thread's affinity
// says on which it may run, and its cgroups' quotas for how long.
//
// A thread that spins takes no core from a neighbour who has a use for it, but
// it does use up a quota that they share, and the kernel then stops them all.
// Thread-compatible.

#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace muster::collectives {

class CpuQuota {
 public:
  // `root` has /proc and /sys below it.
  explicit CpuQuota(const std::string& root = "");

  // The least quota of this process's cgroup and of those above it, or
  // infinity.
  double cores() const { return cores_; }

  // Never if the quota is too small for a daemon and one replica to spin, and
  // not for a while after it has run out.
  bool AllowsSpinning(absl::Time now) {
    if (now >= next_look_) Look(now);
    return now >= paused_until_;
  }

 private:
  void Add(const std::string& folder);
  void Look(absl::Time now);
  int64_t CountThrottledPeriods() const;

  double cores_ = std::numeric_limits<double>::infinity();
  std::vector<std::string> statistics_;  // A file for each quota.
  int64_t throttled_periods_ = 0;
  absl::Time next_look_ = absl::InfiniteFuture();
  absl::Time paused_until_ = absl::InfinitePast();
  absl::Duration pause_;
};

// How many threads can work at once without being throttled. At least 1.
int UsableCores();

}  // namespace muster::collectives
