// What a worker makes of the silence of one link, or of both.

#include "server/worker/failure_detector.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "absl/time/time.h"

namespace muster::server {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class FailureDetectorTest : public testing::Test {
 protected:
  struct Traffic {
    bool data = false;
    bool control = false;
    bool trickle = false;
  };

  FailureDetectorTest() {
    clock_.Advance(now_);
    watch_.OnLinksUp(1, /*incarnation=*/1);
  }

  // The heartbeat timeout is 5 s.
  void Pass(int tenths_of_a_second, Traffic traffic) {
    for (int i = 0; i < tenths_of_a_second; ++i) {
      clock_.Advance(now_ += absl::Milliseconds(100));
      if (traffic.control) watch_.OnFrame(1, /*control=*/true);
      if (traffic.data) watch_.OnFrame(1, /*control=*/false);
      if (traffic.trickle && watch_.IsDataLate(1)) {
        watch_.OnDataBytes(1, absl::Milliseconds(300));
      }
      for (const int worker : watch_.TakeStalls()) stalls_.push_back(worker);
      for (const auto& loss : watch_.TakeLosses()) losses_.push_back(loss.why);
    }
  }

  const Identity self_ = {.spec = {.workers = {{{"worker", 0}, {"a", 1}},
                                               {{"worker", 1}, {"b", 1}}}}};
  absl::Time now_ = absl::UnixEpoch();
  cluster::StallClock clock_{absl::Seconds(1)};
  FailureDetector watch_{self_, clock_};
  std::vector<int> stalls_;
  std::vector<std::string> losses_;
};

TEST_F(FailureDetectorTest, OneSilentLinkHasStalledAfterTheTimeout) {
  Pass(50, {.control = true});
  EXPECT_THAT(stalls_, IsEmpty());
  Pass(1, {.control = true});
  ASSERT_THAT(stalls_, ElementsAre(1));
  EXPECT_THAT(watch_.DescribeStall(1),
              HasSubstr("data link between worker:0 at a:1 and worker:1 at"));
  EXPECT_TRUE(watch_.connected(1));

  // The other worker has not closed the links, as it was asked to.
  Pass(21, {.control = true});
  EXPECT_THAT(stalls_, ElementsAre(1));
  EXPECT_FALSE(watch_.connected(1));
  EXPECT_TRUE(watch_.stalled(1));
}

TEST_F(FailureDetectorTest, TwoSilentLinksAreALostWorker) {
  Pass(10, {.data = true});
  Pass(51, {});
  EXPECT_THAT(stalls_, IsEmpty());
  EXPECT_THAT(losses_, ElementsAre(HasSubstr("frozen or cut off")));
}

TEST_F(FailureDetectorTest, ALinkMayRecoverAMomentAfterTheOther) {
  Pass(48, {});
  Pass(6, {.control = true});
  Pass(100, {.data = true, .control = true});
  EXPECT_THAT(stalls_, IsEmpty());
  EXPECT_THAT(losses_, IsEmpty());
}

TEST_F(FailureDetectorTest, BytesOfAFrameKeepALinkFromStalling) {
  Pass(300, {.control = true, .trickle = true});
  EXPECT_THAT(stalls_, IsEmpty());
  Pass(51, {.control = true});
  EXPECT_THAT(stalls_, ElementsAre(1));
}

}  // namespace
}  // namespace muster::server
