#include "collectives/group/replica_calls.h"

#include <algorithm>

#include "collectives/group/call_history.h"

namespace muster::collectives {

std::vector<OpenCall> OpenCallsOf(WorldRank replica, Groups groups) {
  std::vector<OpenCall> open;
  for (const GroupState* group : groups) {
    const int rank = group->in_call() ? group->view().FromWorld(replica) : -1;
    if (rank < 0) continue;
    for (const Call& call : group->calls()) {
      const OpenCall each = {group, &call, rank};
      if (each.participant().buffers != nullptr) open.push_back(each);
    }
  }
  std::ranges::stable_sort(open, {}, [](const OpenCall& each) {
    return each.participant().arrived;
  });
  return open;
}

std::vector<MadeCall> LastCallsOf(WorldRank replica, Groups groups,
                                  absl::Span<const OpenCall> open,
                                  const FlightRecorder& recorder) {
  const int64_t epoch = groups.front()->view().epoch;
  std::vector<MadeCall> calls;
  for (auto entry = recorder.entries().rbegin();
       entry != recorder.entries().rend() && entry->epoch == epoch &&
       calls.size() < kRecentCalls;
       ++entry) {
    if (entry->world_rank != replica) continue;
    calls.insert(calls.begin(), {entry->group, entry->group_key, entry->summary,
                                 entry->started});
  }
  for (const OpenCall& each :
       open.last(std::min<size_t>(open.size(), kRecentCalls))) {
    calls.push_back(each.AsMade());
  }
  // The calls of others may have pushed its own out of the recorder.
  for (const GroupState* group : calls.empty() ? groups : Groups()) {
    const GroupView& view = group->view();
    const int rank = view.FromWorld(replica);
    if (rank < 0) continue;
    const Activity& activity = group->roll_call().activity(view.LocalOf(rank));
    if (activity.calls > 0)
      calls.push_back({view.name, view.key, activity.last, activity.last_time});
  }
  std::ranges::stable_sort(calls, {}, &MadeCall::started);
  if (calls.size() > kRecentCalls)
    calls.erase(calls.begin(), calls.end() - kRecentCalls);
  return calls;
}

}  // namespace muster::collectives
