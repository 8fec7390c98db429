// Follows who waits for whom, to those at fault. A pure function of plain
// values.

#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"

namespace muster::collectives {

struct Waiter {
  enum class State : uint8_t {
    // It waits for nobody, so a chain of waits ends here.
    kCause,
    // It cannot go on without all of the ranks, or without any one of them.
    kBlocked,
    kBlockedOnAny,
    // It has calls that need the ranks, but may be doing something else.
    kUnsure,
    // Its stack shows it elsewhere, and it has only started sends and receives.
    // A program does that ahead of time, so they do not explain its absence.
    kListening,
    // It waits in a transfer, or reacts to an error, and the ranks are to blame
    // for that.
    kHeldUp,
  };

  State state = State::kCause;
  std::vector<int> waits_for;
  // Whether it has made the call whose wait is followed.
  bool is_caller = false;
};

struct WaitVerdict {
  // All whom the call waits for, directly or not, and whether each is at fault.
  std::map<int, bool> ranks;
  // If there is a deadlock: ranks of which each waits for the next, and the
  // last for the first.
  std::vector<int> cycle;
};

// `needed` are the ranks that the call itself waits for. At fault are those at
// the end of a chain, those in a deadlock, those that only listen, and those
// that a cycle passes through although they are free to go on. Failing all
// that, it is `needed`.
WaitVerdict FollowWaits(absl::Span<const int> needed,
                        absl::FunctionRef<Waiter(int rank)> look_up);

}  // namespace muster::collectives
