// Watches one group's calls, to warn of a slow one and to break the group when
// a timeout runs out.
//
// A worker sends its row only when all its replicas have arrived, so a missing
// row does not say which of them is missing, let alone why. Before it blames
// anyone, this worker asks all workers of the world, as waits may lead out of
// the group. It looks into one call at a time.
//
// A GroupTable owns one for each group, and only its thread may call it.

#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/engine/frame.h"
#include "collectives/group/group_state.h"
#include "collectives/group/stall_diagnosis.h"
#include "collectives/group/stall_reporter.h"

namespace muster::collectives {

class StallInspector {
 public:
  // All must outlive it.
  StallInspector(const GroupState& world, const GroupState& group,
                 StallReporter& own_reporter, Outbox& outbox)
      : world_(world),
        group_(group),
        own_reporter_(own_reporter),
        outbox_(outbox) {}

  // These two return DEADLINE_EXCEEDED when the group must break.
  absl::Status Tick(absl::Time now);
  absl::Status OnReport(WorkerId from, StallReport report, absl::Time now);

 private:
  struct Inspection {
    int64_t serial = 0;  // The call's.
    absl::Time opened;
    // By worker of the world. Nothing while its answer is awaited.
    std::vector<std::optional<ReceivedReport>> reports;
    int members_awaited = 0;  // Workers of the group.
  };

  // That of the inspection, unless it has ended.
  const Call* FindCall() const;
  void Open(const Call& call, absl::Time now);
  // Unless it `must`, it goes on waiting for a report that it lacks.
  absl::Status Close(bool must, absl::Time now);
  absl::Status Conclude(const Call& call, const StallDiagnosis& diagnosis,
                        absl::Time now) const;

  const GroupState& world_;
  const GroupState& group_;
  StallReporter& own_reporter_;
  Outbox& outbox_;

  std::optional<Inspection> inspection_;
  int64_t queries_ = 0;
  absl::Time warned_at_ = absl::InfinitePast();
  int64_t warned_of_ = 0;
};

}  // namespace muster::collectives
