// Whom a slow call is said to wait for, and when.

#include "collectives/group/stall_inspector.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "muster/error.h"
#include "tests/sim/memory_buffers.h"
#include "tests/unit/collectives/fake_group.h"

namespace muster::collectives {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Ranks 0 and 1 are here, 2 and 3 on worker 1, and 4 on worker 2.
class StallInspectorTest : public testing::Test {
 protected:
  using StalledRank = StallReport::StalledRank;

  static absl::Time At(double seconds) {
    return absl::UnixEpoch() + absl::Seconds(seconds);
  }
  static StalledRank Absent(int rank, std::vector<int> waits_for = {}) {
    return {WorldRank{rank}, true, "is away", !waits_for.empty(), waits_for};
  }

  void EnterBarrier(const std::vector<int>& ranks, double timeout) {
    for (const int rank : ranks) {
      Submission barrier =
          sim::MemoryBuffers::Submit({}, rank, [](const auto&) {});
      barrier.timeout = absl::Seconds(timeout);
      roll_call_.Enter(rank, std::move(barrier), At(0));
    }
  }

  // Answers the last query for both other workers.
  absl::Status Report(double seconds, std::vector<StalledRank> first,
                      std::vector<StalledRank> second = {}) {
    EXPECT_EQ(
        inspector_.OnReport(1, {last_query(), std::move(first)}, At(seconds)),
        absl::OkStatus());
    return inspector_.OnReport(2, {last_query(), std::move(second)},
                               At(seconds));
  }
  int64_t last_query() const {
    return std::get<StallQuery>(outbox_.sent.back().second).id;
  }
  bool Survives(double seconds) { return inspector_.Tick(At(seconds)).ok(); }

  const GroupView view_ = WorldOf({2, 2, 1}, 0);
  KeptOutbox outbox_;
  RollCall roll_call_{view_};
  Departures departures_{view_};
  Watchers watchers_{view_, departures_, outbox_};
  std::optional<StalledRank> elsewhere_;
  StallInspector inspector_{
      view_,
      roll_call_,
      departures_,
      watchers_,
      [this](WorldRank, absl::Time) { return elsewhere_; },
      outbox_};
};

TEST_F(StallInspectorTest, ItWarnsAfterTenSecondsAndThenEveryMinute) {
  EnterBarrier({0, 1}, 600);
  for (const auto& [seconds, warns] :
       {std::pair(9.9, false), {10, true}, {69, false}, {70, true}}) {
    outbox_.sent.clear();
    ASSERT_TRUE(Survives(seconds));
    ASSERT_EQ(outbox_.sent.size(), warns ? 2 : 0) << seconds;
    if (!warns) continue;
    EXPECT_EQ(Report(seconds, {Absent(3)}), absl::OkStatus());
  }
  EXPECT_THAT(outbox_.log,
              ElementsAre(HasSubstr("10 s for:\n  rank 3 (worker:1): is away"),
                          HasSubstr("70 s for:")));
}

TEST_F(StallInspectorTest, ATimeoutBlamesTheAbsentReplicasAndNotTheirWorkers) {
  EnterBarrier({0}, 2);
  ASSERT_TRUE(Survives(2));
  const absl::Status error = Report(2, {Absent(3)});
  EXPECT_EQ(error.code(), absl::StatusCode::kDeadlineExceeded);
  EXPECT_THAT(RanksAtFault(error), ElementsAre(1, 3));
  EXPECT_THAT(error.message(),
              HasSubstr("rank 1 (worker:0): has not made the call"));
}

TEST_F(StallInspectorTest, TheBlamePassesToTheRankAtTheEndOfAWait) {
  EnterBarrier({0, 1}, 2);
  ASSERT_TRUE(Survives(2));
  EXPECT_THAT(
      RanksAtFault(Report(2, {Absent(2, {3}), Absent(3, {4})}, {Absent(4)})),
      ElementsAre(4));
}

TEST_F(StallInspectorTest, RanksThatWaitOnlyForEachOtherAreAllBlamed) {
  EnterBarrier({0, 1}, 2);
  ASSERT_TRUE(Survives(2));
  EXPECT_THAT(RanksAtFault(Report(2, {Absent(2, {4})}, {Absent(4, {2})})),
              ElementsAre(2, 4));
}

TEST_F(StallInspectorTest, AWorkerHasHalfASecondToAnswerTheLatestQuery) {
  EnterBarrier({0, 1}, 2);
  ASSERT_TRUE(Survives(2));
  ASSERT_TRUE(inspector_.OnReport(1, {last_query()}, At(2)).ok());
  ASSERT_TRUE(inspector_.OnReport(2, {last_query() - 1}, At(2)).ok());
  ASSERT_TRUE(Survives(2.4));
  const absl::Status error = inspector_.Tick(At(2.5));
  EXPECT_THAT(RanksAtFault(error), ElementsAre(4));
  EXPECT_THAT(error.message(), HasSubstr("its worker does not answer"));
}

TEST_F(StallInspectorTest, AWorkerCannotAccuseTheReplicaOfAnother) {
  EnterBarrier({0, 1}, 2);
  ASSERT_TRUE(Survives(2));
  EXPECT_THAT(RanksAtFault(Report(2, {Absent(2), Absent(4), Absent(99)})),
              ElementsAre(2));
}

TEST_F(StallInspectorTest, ItAnswersWithWhatItsAbsentReplicasDoInstead) {
  EnterBarrier({0}, 600);
  const auto answer = [&](int64_t call) {
    return inspector_.Answer({7, {.number = call}}, At(3)).stalled_ranks;
  };
  const auto says = [](const char* text) {
    return testing::Field(&StalledRank::text, HasSubstr(text));
  };
  EXPECT_THAT(answer(1), ElementsAre(says("or any other")));
  EXPECT_THAT(answer(2), ElementsAre(says("its last was barrier #1, 3 s ago"),
                                     says("or any other")));
  elsewhere_ = Absent(1, {4});
  EXPECT_THAT(answer(1), ElementsAre(says("has not made the call; is away")));
}

}  // namespace
}  // namespace muster::collectives
