// When a long wait is reported. Thread-compatible.

#pragma once

#include "absl/time/time.h"

namespace muster::collectives {

// When a wait first earns a warning, and how long until the next.
inline constexpr absl::Duration kFirstWarning = absl::Seconds(10);
inline constexpr absl::Duration kNextWarning = absl::Seconds(60);

class WarningTimer {
 public:
  WarningTimer() = default;
  explicit WarningTimer(absl::Time wait_began)
      : next_(wait_began + kFirstWarning) {}

  // True once for each warning.
  bool IsDue(absl::Time now) {
    if (now < next_) return false;
    next_ = now + kNextWarning;
    return true;
  }
  void Postpone(absl::Duration by) { next_ += by; }

 private:
  absl::Time next_ = absl::InfiniteFuture();
};

}  // namespace muster::collectives
