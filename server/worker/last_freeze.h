// What a worker knows of the last time that it was itself stopped. The others
// may have given it up meanwhile. A Node owns it, and its jobs fill it in.

#pragma once

#include <set>

#include "absl/time/time.h"

namespace muster::server {

struct LastFreeze {
  // Whether links may still close on this worker's account.
  bool IsJustOver(absl::Time now) const {
    return now - ended < absl::Seconds(1);
  }

  absl::Time ended = absl::InfinitePast();
  absl::Duration length;
  // Whether it had sent no heartbeat for long enough to be given up.
  bool was_too_long = false;
  // The workers that have not shown since then that they still count on it.
  std::set<int> unanswered;
  // Those of them that have had time to give this one up, and whose links still
  // seem to be open.
  std::set<int> unproven;
};

}  // namespace muster::server
