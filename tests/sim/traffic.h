// Counts what workers send each other for one call, in the simulator. Each
// worker has one device, and the tuning values are the defaults.

#pragma once

#include <cstdint>

#include "absl/status/statusor.h"

namespace muster::sim {

inline constexpr int64_t kSmallBytes = 8;
inline constexpr int64_t kLargeBytes = 256 << 10;
// In the gathers, rank 0 has kLargeBytes and every other rank has this.
inline constexpr int64_t kShortBytes = 2 << 10;

enum class Workload : uint8_t {
  kSmallReduce,
  kDirectReduce,
  kRingReduce,
  kTrueGather,
  kPaddedGather,
};

// Means over the workers. Heartbeats do not count.
struct Traffic {
  double frames = 0;
  double tensor_bytes = 0;
  // These two are of the worker and the relayed frame that have most.
  int64_t most_frames = 0;
  size_t most_runs = 0;
};

// Fails if the run breaks the contract.
absl::StatusOr<Traffic> MeasureTraffic(Workload workload, int workers);

}  // namespace muster::sim
