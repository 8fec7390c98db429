// Schedules: who sends which block to whom, as plain data.
//
// Each worker holds one value per block. A copy replaces the receiver's value
// with the sender's, which is final. A combine hands over a partial result,
// and the receiver folds all those of a round with its own, in worker order.
// tests/unit/collectives/schedule_checker.h proves what these functions return.

#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "collectives/agreement/descriptor.h"

namespace muster::collectives {

inline constexpr int kNobody = -2;

// The journey that one block must make.
struct Route {
  // The worker that has it, or kAll if it is reduced from every worker's part.
  int origin = kAll;
  // The worker at which it is reduced, or through which it is relayed.
  int home = 0;
  int destination = kAll;
  // By worker, if it is reduced from only some. A ring cannot do that.
  std::vector<bool> lacks_part = {};
};

struct Transfer {
  enum class Kind : uint8_t { kCopy, kCombine };

  int from = 0;
  int to = 0;
  int block = 0;
  Kind kind = Kind::kCopy;
};

using Round = std::vector<Transfer>;
using Schedule = std::vector<Round>;

// Two rounds: into each block's home, and out of it.
Schedule DirectSchedule(int workers, absl::Span<const Route> routes);

// Blocks that all workers give to, or get, pass from neighbour to neighbour.
Schedule RingSchedule(int workers, absl::Span<const Route> routes);

// One worker's share in the schedule of one block. The rounds drop out, since
// it acts as soon as its operands are there.
struct Role {
  absl::InlinedVector<int, 2> combine_from;
  int combine_to = kNobody;
  int copy_from = kNobody;
  absl::InlinedVector<int, 2> copy_to;
};

std::vector<Role> RolesOf(const Schedule& schedule, int blocks, int worker);

}  // namespace muster::collectives
