// Tells a waiting thread whether to spin or to sleep. Thread-compatible.
//
// A thread that yields between its looks takes no core from anyone who has a
// use for it. But a neighbour that never waits keeps the core for a whole time
// slice, whereas a thread that is woken goes first. So when yields keep taking
// that long, the thread stops spinning, for longer each time that it retries.

#pragma once

#include <algorithm>
#include <utility>

#include "absl/time/time.h"

namespace muster::proto {

class SpinGuard {
 public:
  bool MaySpin(absl::Time now) const { return now >= paused_until_; }

  // Of a yield.
  void Record(absl::Time start, absl::Time end) {
    if (end - start < kTimeSlice) {
      if (short_yields_ < kProofOfCalm) ++short_yields_;
    } else if (std::exchange(short_yields_, 0) == kProofOfCalm) {
      pause_ = absl::ZeroDuration();
    } else {
      pause_ = std::clamp(4 * pause_, kShortestPause, kLongestPause);
      paused_until_ = end + pause_;
    }
  }

 private:
  // About the least that the scheduler gives.
  static constexpr absl::Duration kTimeSlice = absl::Milliseconds(1);
  // After this many short yields, a long one is chance.
  static constexpr int kProofOfCalm = 16;
  static constexpr absl::Duration kShortestPause = absl::Milliseconds(2);
  static constexpr absl::Duration kLongestPause = absl::Milliseconds(250);

  int short_yields_ = kProofOfCalm;
  absl::Duration pause_;
  absl::Time paused_until_ = absl::InfinitePast();
};

}  // namespace muster::proto
