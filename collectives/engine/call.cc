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
  return *std::ranges::find_if(
      view.local().ranks, [this](int rank) { return table[rank] != nullptr; });
}

const Descriptor& Call::AnyDescriptor(const GroupView& view) const {
  for (const int rank : view.local().ranks) {
    if (table[rank] != nullptr) return *table[rank];
  }
  return **std::ranges::find_if(
      table, [](const auto& each) { return each != nullptr; });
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
