// What the launcher asks of daemons. It keeps protobuf's headers out of the
// rest.

#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "client/launch/daemons.h"

namespace muster::cli {

// Each worker's number of devices as the worker `self` knows it, and 0 for one
// of which it has not heard.
absl::StatusOr<std::vector<int>> DeviceCounts(const client::Daemons& daemons,
                                              int self);

// Whether every worker that still runs knows the devices of all.
bool AllKnowDeviceCounts(const client::Daemons& daemons);

// The replicas that wait to join while the group has no member, as the ranks
// that they would have in a whole group. Empty if there is or may be a member.
std::vector<int> StrandedRanks(const client::Daemons& daemons);

// How many members the newest epoch has had. 0 if no worker knows of any.
int SizeOfLastEpoch(const client::Daemons& daemons);

}  // namespace muster::cli
