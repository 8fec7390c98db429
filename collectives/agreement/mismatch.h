// The ways in which two valid descriptors can disagree, and how an error tells
// of them.

#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "collectives/agreement/descriptor.h"
#include "collectives/agreement/group_view.h"

namespace muster::collectives {

// An equivalence relation.
bool Matches(const Descriptor& a, const Descriptor& b);

// The error for a table in which not all descriptors match. It blames the ranks
// outside the largest set that does; of equal sets, the lowest rank's wins.
// Ranks that have no part in the call are null.
absl::Status ExplainMismatch(const GroupView& view, const Instance& instance,
                             const Table& table);

// What one rank said or did, as a line under an error's headline.
struct Finding {
  int rank = 0;
  bool at_fault = false;
  std::string text;
};

// The headline, then a line for each set of ranks with the same finding. The
// findings come in rank order.
absl::Status ErrorWithFindings(absl::StatusCode code,
                               absl::string_view headline,
                               const GroupView& view,
                               const std::vector<Finding>& findings);

// `all_gather #41 (axis 0) of group "world"`.
std::string Title(const GroupView& view, const Descriptor& descriptor,
                  const Instance& instance);

}  // namespace muster::collectives
