// The frames by which a worker finds out whom a slow call waits for. Their
// ranks are the world's, as waits lead from group to group. Trust none of their
// text.

#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/agreement/descriptor.h"
#include "collectives/base/ids.h"

namespace muster::collectives {

// Asks what the receiver's replicas are doing, as a call of the frame's group
// has waited long. The receiver need not be in that group.
struct StallQuery {
  // The id of one that only asks whether the receiver still counts on the
  // sender. Its report is empty, and comes at once.
  static constexpr int64_t kProbe = 0;
  // Stands for a Send or a Recv. Nobody has made a call of this number.
  static constexpr Instance kUnmade = {.number =
                                           std::numeric_limits<int64_t>::max()};

  int64_t id = 0;
  Instance instance;
  int64_t relayed = 0;  // The sender's, as RowExchange::relayed.
};

struct StallReport {
  // A call that a replica is in, in any group.
  struct Wait {
    // All of `ranks`, any one of them, or tensors that are moving.
    enum class For : uint8_t { kAllOf, kAnyOf, kTransfer };

    uint64_t group_key = 0;
    Instance instance;  // StallQuery::kUnmade for a Send or a Recv.
    std::string text;   // "barrier #1 of group "pair" at train.py:26".
    For kind = For::kAllOf;
    // For a roll call, all ranks of the workers whose rows are missing. Some
    // may have made the call. For the call that the query is about, none.
    std::vector<int> ranks;
    // Whether a thread is known to wait for it. Otherwise the program may be
    // anywhere.
    bool awaited = false;
    absl::Duration age;
  };

  struct Replica {
    WorldRank rank{};
    // Whether it has yet to make the call.
    bool absent = false;
    // If it is in the call: the title that it gave, and its site.
    std::string call;
    // If it holds up a call that it has made: how, and in which group.
    std::string stall;
    uint64_t stalled_in = 0;
    std::vector<Wait> waits;
    // The error that it may be reacting to, with the world's ranks.
    absl::Status told;
    // Its last few calls, oldest first, and the time since the last began.
    std::vector<std::string> recent;
    absl::Duration idle;
    // Whether it does not answer.
    bool stopped = false;
    // Where it is now, if that is known and no wait says it: Stack::Summary,
    // and then the frames.
    std::vector<std::string> place;
  };

  int64_t id = 0;
  std::vector<Replica> replicas;  // All that have not left the world.
  // None of them has made the subgroup.
  bool no_such_group = false;
  // By the key of each group that has any: as RowExchange::relayed.
  std::map<uint64_t, int64_t> relayed;
};

}  // namespace muster::collectives
