// Makes one account of a slow call from all workers' stall reports: whom it
// waits for, who is at fault, and the words for that. A value that holds until
// the next event.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/engine/call.h"
#include "collectives/engine/stall_report.h"
#include "collectives/group/group_state.h"
#include "collectives/group/wait_graph.h"

namespace muster::collectives {

struct ReceivedReport {
  StallReport report;
  absl::Duration delay;  // From the query.
};

class StallDiagnosis {
 public:
  // The reports are by worker of the world, and nothing for one that has not
  // answered. All arguments must outlive it.
  StallDiagnosis(const GroupState& world, const GroupState& group,
                 const Call& call,
                 absl::Span<const std::optional<ReceivedReport>> reports);

  // Whether a report is missing that could change it.
  bool lacks_report() const { return lacks_report_; }
  bool names_anyone() const { return !verdict_.ranks.empty(); }

  // DEADLINE_EXCEEDED, with the account under the headline. Ranks at fault
  // outside the group are in the cause that it carries.
  absl::Status ToError(absl::string_view headline,
                       absl::string_view footnote) const;

 private:
  using Replica = StallReport::Replica;

  // Ranks here are the world's.
  const std::optional<ReceivedReport>& ReportOn(int rank) const {
    return reports_[world_.view().members[rank].worker];
  }
  // -1 for one outside the group.
  int MemberOf(int rank) const {
    return group_.view().FromWorld(WorldRank{rank});
  }
  const Departures::Entry* DepartureOf(int rank) const;
  bool HasLeftGroup(int rank) const;
  bool IsAbsent(int rank) const;
  std::vector<int> Needed() const;
  Waiter WaiterOf(int rank) const;
  // Only for a rank whose worker has answered.
  int64_t TablesAt(int rank, uint64_t group_key) const;
  std::vector<int> AwaitedIn(const StallReport::Wait& wait, int waiter) const;

  std::string Describe(int rank) const;
  std::string DescribeActivity(const Replica& replica) const;
  std::string DescribeCaller(int rank) const;
  std::string DescribeCycle() const;
  std::string CompareRecentCalls() const;
  std::string NameRanks(absl::Span<const int> ranks) const;

  const GroupState& world_;
  const GroupState& group_;
  const Call& call_;
  const absl::Span<const std::optional<ReceivedReport>> reports_;
  std::vector<const Replica*> replicas_;  // By rank. Null if not reported.
  std::vector<int> needed_;  // The ranks that the call itself waits for.
  WaitVerdict verdict_;
  bool lacks_report_ = false;
};

}  // namespace muster::collectives
