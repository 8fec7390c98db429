#include "collectives/engine/call.h"

#include <algorithm>

namespace muster::collectives {

void Submission::TurnAway(const absl::Status& error) const {
  if (descriptor.collective == Collective::kCommit) {
    buffers->Answer({.verdict = false}, {});
  } else {
    buffers->Fail(error);
  }
}

int Call::Caller(const GroupView& view) const {
  int rank = view.local().first_rank;
  while (table[rank] == nullptr) ++rank;
  return rank;
}

const Descriptor& Call::AnyDescriptor(const GroupView& view) const {
  int rank = view.local().first_rank;
  while (table[rank] == nullptr) rank = (rank + 1) % view.size();
  return *table[rank];
}

absl::Duration Call::Waited(absl::Time now) const {
  absl::Duration longest;
  for (const LocalParticipant& participant : participants) {
    if (participant.buffers != nullptr)
      longest = std::max(longest, now - participant.arrived);
  }
  return longest;
}

}  // namespace muster::collectives
