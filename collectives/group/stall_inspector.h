// Finds out whom a slow call waits for: to warn of it, and to name the right
// ranks when its timeout runs out.
//
// A worker sends its row only when all its replicas have arrived, so a missing
// row does not say which of them is missing. Before it blames anyone, this
// worker asks. A replica that is absent because it waits for another passes the
// blame on to that one. It looks into one call at a time.
//
// A GroupState owns it, and only its thread may call it.

#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/agreement/group_view.h"
#include "collectives/agreement/mismatch.h"
#include "collectives/engine/frame.h"
#include "collectives/group/departures.h"
#include "collectives/group/roll_call.h"
#include "collectives/group/watchers.h"

namespace muster::collectives {

class StallInspector {
 public:
  using StalledRank = StallReport::StalledRank;
  // What keeps a local replica outside this group's calls.
  using Elsewhere =
      std::function<std::optional<StalledRank>(WorldRank, absl::Time now)>;

  // All that it is given by reference must outlive it.
  StallInspector(const GroupView& view, const RollCall& roll_call,
                 const Departures& departures, const Watchers& watchers,
                 Elsewhere elsewhere, Outbox& outbox)
      : view_(view),
        roll_call_(roll_call),
        departures_(departures),
        watchers_(watchers),
        elsewhere_(std::move(elsewhere)),
        outbox_(outbox) {}

  // These two return DEADLINE_EXCEEDED when the group must break.
  absl::Status Tick(absl::Time now);
  absl::Status OnReport(int worker, StallReport report, absl::Time now);

  StallReport Answer(const StallQuery& query, absl::Time now) const;
  // For another group's stall inspection: the calls of this one that keep a
  // replica.
  std::optional<StalledRank> ExplainBusy(int local, absl::Time now) const;

 private:
  struct Inspection {
    int64_t serial = 0;  // The call's.
    absl::Time closes;
    // By worker. Nothing while its answer is awaited.
    std::vector<std::optional<StallReport>> reports;
    int awaited = 0;
  };

  std::optional<StalledRank> StallOf(int local, absl::Time now) const;
  // If the replica holds up the delegate's call of that instance.
  std::optional<StalledRank> LaunchOwedBy(int local,
                                          const Instance& instance) const;
  // Within its own group, a roll call does not explain missing another call.
  std::optional<StalledRank> WaitOf(int local, bool own_group) const;
  std::string DescribeWait(const Call& call, int rank, bool own_group) const;

  const Call* FindCall(int64_t serial) const;
  void Open(const Call& call, absl::Time now);
  absl::Status Close(absl::Time now);
  std::vector<Finding> FindingsOf(const Call& call,
                                  const Inspection& closed) const;
  // These two are by rank.
  std::vector<const StalledRank*> StalledRanksIn(
      const Inspection& closed) const;
  std::vector<bool> AwaitedBy(
      const Call& call,
      const std::vector<const StalledRank*>& stalled_ranks) const;

  const GroupView& view_;
  const RollCall& roll_call_;
  const Departures& departures_;
  const Watchers& watchers_;
  const Elsewhere elsewhere_;
  Outbox& outbox_;

  std::optional<Inspection> inspection_;
  int64_t queries_ = 0;
  absl::Time warned_at_ = absl::InfinitePast();
  int64_t warned_of_ = 0;
};

}  // namespace muster::collectives
