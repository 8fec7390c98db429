// What a roll call compares only if a replica asks: the sites of a call, and
// the digests of its inputs. Both take a table whose descriptors match.

#pragma once

#include "absl/status/status.h"
#include "collectives/agreement/descriptor.h"
#include "collectives/agreement/group_view.h"

namespace muster::collectives {

// Replicas that give no site are left out.
absl::Status CompareSites(const GroupView& view, const Instance& instance,
                          const Table& table);

// The error names the first input that differs.
absl::Status CompareDigests(const GroupView& view, const Instance& instance,
                            const Table& table);

}  // namespace muster::collectives
