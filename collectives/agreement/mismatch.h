// The ways in which two valid descriptors can disagree, and how an error tells
// of them.

#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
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

// A line for each set of ranks with the same finding, each after a newline and
// starting with `prefix`. The findings come in rank order.
std::string ListFindings(const GroupView& view,
                         const std::vector<Finding>& findings,
                         absl::string_view prefix = "");

// The headline, and then those lines.
absl::Status ErrorWithFindings(absl::StatusCode code,
                               absl::string_view headline,
                               const GroupView& view,
                               const std::vector<Finding>& findings);

// The same, and it says where each rank has made the call of the table.
absl::Status ErrorWithSites(absl::StatusCode code, absl::string_view headline,
                            const GroupView& view, const Table& table,
                            std::vector<Finding> findings);

// The lowest rank of the largest set whose descriptors are alike. It passes
// over those that are null.
int FindMajority(
    const Table& table,
    absl::FunctionRef<bool(const Descriptor&, const Descriptor&)> are_alike);

// `all_gather #41 (axis 0) of group "world"`.
std::string Title(const GroupView& view, const Descriptor& descriptor,
                  const Instance& instance);

}  // namespace muster::collectives
