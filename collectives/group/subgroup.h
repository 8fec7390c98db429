// What a replica asks for when it makes a subgroup, and what it gets. Plain
// values and pure functions.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "collectives/agreement/group_view.h"
#include "collectives/engine/call.h"
#include "collectives/engine/frame.h"

namespace muster::collectives {

// A replica's place in a subgroup.
struct Opening {
  uint64_t key = 0;
  int rank = 0;
  std::vector<int> ranks;  // Every member's in the world.
  int64_t inline_bytes = 0;
};

// The subgroup that a replica asks for.
struct SubgroupSpec {
  uint64_t parent = 0;
  std::vector<int> ranks;
  std::string name;
  // The replica's own reason why it cannot be made.
  absl::Status refusal;
  // What to call it in place of its name, if this is its first member here.
  std::string label;
  Site site;
  // Whether its ranks go in the order of `ranks`, and not in the parent's.
  bool keeps_order = false;
};

// The call in which a subgroup's members meet. Each submits it after Open.
Submission CreationOf(const Opening& opening, const Site& site = {});

bool IsCreation(const Frame::Body& body);

// Makes `ranks`, which are the world's, the members that the caller most likely
// meant, so that they can be told, and puts them in order. Returns what was
// wrong with them.
absl::Status RepairRanks(const GroupView& parent, WorldRank caller,
                         bool keeps_order, std::vector<int>& ranks);

// The view of the subgroup with those ranks, all but its key.
GroupView ViewOfSubgroup(const GroupView& world, const GroupView& parent,
                         const std::vector<int>& ranks, absl::string_view name);

// The error with which all members hear that one of them was refused.
absl::Status ExplainRefusal(const GroupView& view, WorldRank rank,
                            const absl::Status& reason);

}  // namespace muster::collectives
