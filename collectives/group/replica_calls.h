// What one local replica is doing and has done, across all of a worker's
// groups. For stall reports and for status. Pure functions.

#pragma once

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/engine/call.h"
#include "collectives/group/call_summary.h"
#include "collectives/group/flight_recorder.h"
#include "collectives/group/group_state.h"

namespace muster::collectives {

// The world comes first.
using Groups = absl::Span<const GroupState* const>;

struct MadeCall {
  std::string group;
  uint64_t group_key = 0;
  CallSummary summary;
  absl::Time started;
};

// A call that the replica is in. It holds until the next event.
struct OpenCall {
  const Descriptor& descriptor() const { return *call->table[rank]; }
  const Call::LocalParticipant& participant() const {
    return call->participants[group->view().LocalOf(rank)];
  }
  MadeCall AsMade() const {
    return {group->view().name, group->view().key,
            CallSummary(descriptor(), call->instance), participant().arrived};
  }

  const GroupState* group = nullptr;
  const Call* call = nullptr;
  int rank = 0;  // In that group.
};

// Oldest first.
std::vector<OpenCall> OpenCallsOf(WorldRank replica, Groups groups);

// The last few of this epoch, ended or not, oldest first. `open` is what
// OpenCallsOf gives.
std::vector<MadeCall> LastCallsOf(WorldRank replica, Groups groups,
                                  absl::Span<const OpenCall> open,
                                  const FlightRecorder& recorder);

}  // namespace muster::collectives
