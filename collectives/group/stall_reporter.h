// Answers stall queries, this worker's own included. It first asks its replicas
// where they are, and then says what each does in every group.
//
// A GroupTable owns it, and only its thread may call it.

#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "collectives/agreement/first_cause.h"
#include "collectives/engine/stall_report.h"
#include "collectives/group/group_state.h"
#include "collectives/group/replica_calls.h"

namespace muster::collectives {

class StallReporter {
 public:
  struct Answer {
    WorkerId to{};
    uint64_t group_key = 0;
    StallReport report;
  };

  // All must outlive it.
  StallReporter(const GroupState& world, const GroupContext& context,
                const LastErrors& last_errors)
      : world_(world), context_(context), last_errors_(last_errors) {}

  void Ask(WorkerId from, uint64_t group_key, const StallQuery& query,
           absl::Time now);
  bool idle() const { return queries_.empty(); }
  // For the queries whose replicas have answered, or have had the time to.
  std::vector<Answer> TakeAnswers(Groups groups, absl::Time now);

 private:
  struct Query : StallQuery {
    WorkerId from{};
    uint64_t group_key = 0;
    absl::Time asked;
  };

  // Those that have not left the world.
  std::vector<WorldRank> Replicas() const;
  std::optional<StallReport> Report(const Query& query, Groups groups,
                                    absl::Time now) const;
  // `group` is the query's, or null if it is not open here.
  StallReport::Replica Describe(WorldRank replica, const Stack& stack,
                                const Query& query, const GroupState* group,
                                Groups groups, absl::Time now) const;

  const GroupState& world_;
  const GroupContext& context_;
  const LastErrors& last_errors_;
  std::deque<Query> queries_;
};

}  // namespace muster::collectives
