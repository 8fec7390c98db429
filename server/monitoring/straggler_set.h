// The few ranks that a worker's metrics name, out of all that its calls wait
// for. They change seldom, since each change starts a series in Prometheus.
// Thread-compatible.

#pragma once

#include <cstddef>
#include <vector>

#include "absl/time/time.h"
#include "absl/types/span.h"

namespace muster::server {

class StragglerSet {
 public:
  static constexpr size_t kMostRanks = 8;

  // `waits` has each rank's total so far, and never gets shorter.
  void Update(absl::Span<const absl::Duration> waits, absl::Time now);

  // A rank keeps its place in this list until another takes it.
  const std::vector<int>& ranks() const { return ranks_; }

 private:
  std::vector<int> ranks_;
  // By rank: the total at the last update, and the seconds waited lately.
  std::vector<absl::Duration> totals_;
  std::vector<double> recent_;
  absl::Time updated_ = absl::InfinitePast();
};

}  // namespace muster::server
