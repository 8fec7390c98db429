#include "collectives/group/wait_graph.h"

#include <algorithm>
#include <set>

namespace muster::collectives {
namespace {

using Waiters = std::map<int, Waiter>;
using enum Waiter::State;

Waiters Reach(absl::Span<const int> needed,
              absl::FunctionRef<Waiter(int)> look_up) {
  Waiters waiters;
  std::vector<int> next(needed.begin(), needed.end());
  while (!next.empty()) {
    const int rank = next.back();
    next.pop_back();
    if (waiters.contains(rank)) continue;
    for (const int other : (waiters[rank] = look_up(rank)).waits_for) {
      if (!waiters.contains(other)) next.push_back(other);
    }
  }
  return waiters;
}

// Of the waiters that `counts` takes, those on a cycle of such, or between two.
std::set<int> OnCycles(const Waiters& waiters,
                       absl::FunctionRef<bool(const Waiter&)> counts) {
  std::set<int> left;
  for (const auto& [rank, waiter] : waiters) {
    if (counts(waiter)) left.insert(rank);
  }
  for (;;) {
    std::set<int> waiting;
    std::set<int> awaited;
    for (const int rank : left) {
      for (const int other : waiters.at(rank).waits_for) {
        if (!left.contains(other)) continue;
        waiting.insert(rank);
        awaited.insert(other);
      }
    }
    const auto is_off_cycles = [&](int rank) {
      return !waiting.contains(rank) || !awaited.contains(rank);
    };
    if (std::erase_if(left, is_off_cycles) == 0) return left;
  }
}

std::vector<int> FindCycle(const Waiters& waiters, const std::set<int>& among) {
  if (among.empty()) return {};
  std::vector<int> path;
  int rank = *among.begin();
  while (std::ranges::count(path, rank) == 0) {
    path.push_back(rank);
    rank = *std::ranges::find_if(waiters.at(rank).waits_for, [&](int other) {
      return among.contains(other);
    });
  }
  path.erase(path.begin(), std::ranges::find(path, rank));
  std::rotate(path.begin(), std::ranges::min_element(path), path.end());
  return path;
}

// One that waits for any rank is stuck only if all of them are.
std::set<int> FindDeadlocked(const Waiters& waiters) {
  const bool all_are_blocked = std::ranges::all_of(waiters, [](const auto& e) {
    return e.second.state == kBlocked || e.second.state == kBlockedOnAny;
  });
  return OnCycles(waiters, [&](const Waiter& waiter) {
    return all_are_blocked || waiter.state == kBlocked;
  });
}

}  // namespace

WaitVerdict FollowWaits(absl::Span<const int> needed,
                        absl::FunctionRef<Waiter(int)> look_up) {
  const Waiters waiters = Reach(needed, look_up);
  std::set<int> at_fault = FindDeadlocked(waiters);
  WaitVerdict verdict{.cycle = FindCycle(waiters, at_fault)};

  std::set<int> unsure_callers;
  for (const int rank : OnCycles(waiters, [](const Waiter&) { return true; })) {
    const Waiter& waiter = waiters.at(rank);
    if (waiter.state == kUnsure || waiter.state == kListening)
      (waiter.is_caller ? unsure_callers : at_fault).insert(rank);
  }
  for (const auto& [rank, waiter] : waiters) {
    if (waiter.state == kCause ||
        (waiter.state == kListening && !waiter.is_caller))
      at_fault.insert(rank);
  }
  if (at_fault.empty()) at_fault = unsure_callers;
  if (at_fault.empty()) at_fault.insert(needed.begin(), needed.end());
  for (const auto& [rank, waiter] : waiters)
    verdict.ranks[rank] = at_fault.contains(rank);
  return verdict;
}

}  // namespace muster::collectives
