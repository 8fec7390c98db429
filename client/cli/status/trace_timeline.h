// The calls that a cluster's workers remember, on one clock. Plain values and a
// pure function.
//
// Hosts' clocks play no part. A worker tells how long ago things happened, and
// what is left unknown, the moment of its answer, follows from the roll calls:
// each ends on all workers within one hop of the network.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/status/cluster_state.h"

namespace muster::cli {

// One replica's part in one call. Times are in microseconds after the answers.
struct TracedCall {
  int daemon = 0;  // A place in ClusterState::daemons.
  std::string job;
  std::string group;
  int64_t epoch = 0;
  int rank = 0;
  std::string title;
  int64_t start = 0;
  int64_t end = 0;
  // When its wait for the others ended, if that is known.
  std::optional<int64_t> agreed;
  // The ranks to which most of that wait is known to be due.
  std::vector<int> awaited;
  // The worker's record. Null if the call has not ended.
  const v1::RecentCall* ended = nullptr;
  std::string site;
  const v1::Inputs* inputs = nullptr;  // Null if they are not known.
};

// In the order of their starts. They point into `cluster`.
std::vector<TracedCall> MakeTimeline(const ClusterState& cluster);

}  // namespace muster::cli
