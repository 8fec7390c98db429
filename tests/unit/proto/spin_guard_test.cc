#include "proto/shm/spin_guard.h"

#include <gtest/gtest.h>

namespace muster::proto {
namespace {

class SpinGuardTest : public testing::Test {
 protected:
  // Returns how long the guard then forbids spinning, and waits that out.
  absl::Duration YieldFor(absl::Duration away) {
    guard_.Record(now_, now_ + away);
    const absl::Time back = now_ += away;
    while (!guard_.MaySpin(now_)) now_ += absl::Milliseconds(1);
    return now_ - back;
  }
  absl::Duration LoseATimeSlice() { return YieldFor(absl::Milliseconds(3)); }
  void SpinInPeace() {
    for (int turn = 0; turn < 100; ++turn)
      ASSERT_EQ(YieldFor(absl::Microseconds(200)), absl::ZeroDuration());
  }

 private:
  SpinGuard guard_;
  absl::Time now_ = absl::UnixEpoch();
};

TEST_F(SpinGuardTest, ALongYieldNowAndThenChangesNothing) {
  for (int turn = 0; turn < 10; ++turn) {
    EXPECT_EQ(LoseATimeSlice(), absl::ZeroDuration());
    SpinInPeace();
  }
}

TEST_F(SpinGuardTest, BesideABusyNeighbourItSoonLosesUnderTwoPercent) {
  for (int turn = 0; turn < 5; ++turn) LoseATimeSlice();
  for (int turn = 0; turn < 10; ++turn) {
    const absl::Duration pause = LoseATimeSlice();
    EXPECT_GT(pause, absl::Milliseconds(150));
    EXPECT_LT(pause, absl::Seconds(1));
  }
}

TEST_F(SpinGuardTest, ItForgetsANeighbourThatHasGone) {
  for (int turn = 0; turn < 10; ++turn) LoseATimeSlice();
  SpinInPeace();
  EXPECT_EQ(LoseATimeSlice(), absl::ZeroDuration());
  EXPECT_LT(LoseATimeSlice(), absl::Milliseconds(5));
}

}  // namespace
}  // namespace muster::proto
