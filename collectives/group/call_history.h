// A group's last few calls without a key, as each rank made them. Every worker
// has the same, so a mismatch can show them without another word between
// workers.
//
// A GroupState owns it, and only its thread may call it.

#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "collectives/agreement/descriptor.h"
#include "collectives/group/call_summary.h"

namespace muster::collectives {

inline constexpr int kRecentCalls = 4;

// One rank's last few calls, oldest first.
struct RecentCalls {
  int rank = 0;
  bool at_fault = false;
  std::vector<std::string> calls;
};

// Lines for an error, with a column for each set of ranks whose calls are the
// same. The ranks come in rising order. Nothing unless there are two columns
// and two rows.
std::string SideBySide(const std::vector<RecentCalls>& ranks);

class CallHistory {
 public:
  // For a complete table.
  void Add(const Table& table, const Instance& instance);

  // The error of the newest call, and then all of them side by side if the
  // ranks have taken different branches.
  absl::Status Explain(const absl::Status& error, int size) const;

 private:
  // Neighbours that have made a call alike.
  struct Run {
    int first_rank = 0;
    CallSummary summary;
  };

  std::array<absl::InlinedVector<Run, 1>, kRecentCalls> calls_;
  int64_t count_ = 0;
};

}  // namespace muster::collectives
