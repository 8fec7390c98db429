// Whom a slow call is said to wait for, and when.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "collectives/cpu/thread_pool.h"
#include "collectives/group/group_table.h"
#include "muster/error.h"
#include "tests/sim/memory_buffers.h"
#include "tests/unit/collectives/fake_group.h"

namespace muster::collectives {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

// Ranks 0 and 1 are here, 2 and 3 on worker 1, and 4 on worker 2.
class StallInspectorTest : public testing::Test, private StackSource {
 protected:
  using Replica = StallReport::Replica;
  using For = StallReport::Wait::For;

  static absl::Time At(double seconds) {
    return absl::UnixEpoch() + absl::Seconds(seconds);
  }
  static Replica Arrived(int rank) { return {WorldRank{rank}}; }
  static Replica Absent(int rank) { return {WorldRank{rank}, true}; }
  static Replica InRecv(int rank, std::vector<int> from, bool awaited = true,
                        double age = 1) {
    Replica replica = Absent(rank);
    replica.recent = {"recv"};
    replica.waits = {{0, StallQuery::kUnmade, "in recv",
                      from.size() == 1 ? For::kAllOf : For::kAnyOf, from,
                      awaited, absl::Seconds(age)}};
    return replica;
  }

  void EnterBarrier(const std::vector<int>& ranks, double timeout) {
    for (const int rank : ranks) {
      Submission barrier =
          sim::MemoryBuffers::Submit({}, rank, [](const auto&) {});
      barrier.timeout = absl::Seconds(timeout);
      barrier.descriptor.site = Site("a.py:3");
      groups_.Submit(WorldRank{rank}, std::move(barrier), At(0));
    }
  }

  // Answers the last query for one other worker, or for both.
  void ReportFrom(int worker, double seconds, std::vector<Replica> replicas) {
    groups_.Receive(WorkerId{worker}, 0,
                    StallReport{last_query_, std::move(replicas)}, At(seconds));
  }
  const absl::Status& Report(double seconds, std::vector<Replica> first,
                             Replica second = Arrived(4)) {
    ReportFrom(1, seconds, std::move(first));
    ReportFrom(2, seconds, {std::move(second)});
    return groups_.world().error();
  }
  // Returns how many queries it has sent.
  int Tick(double seconds) {
    outbox_.sent.clear();
    groups_.Tick(At(seconds));
    int queries = 0;
    for (const auto& [worker, body] : outbox_.sent) {
      if (const auto* query = std::get_if<StallQuery>(&body)) {
        last_query_ = query->id;
        ++queries;
      }
    }
    return queries;
  }
  void TimeOut(const std::vector<int>& ranks) {
    EnterBarrier(ranks, 2);
    ASSERT_EQ(Tick(2), 2);
  }

  KeptOutbox outbox_;
  FlightRecorder recorder_;
  ThreadPool pool_;
  const GroupContext context_{outbox_, recorder_, pool_, *this};
  GroupTable groups_{WorldOf({2, 2, 1}, 0), context_};
  int64_t last_query_ = 0;
  // Of the local ranks. Any other has no frames.
  std::map<int, std::optional<Stack>> stacks_;

 private:
  void Ask(WorldRank /*rank*/, absl::Time /*now*/) override {}
  std::optional<Stack> Find(WorldRank rank, absl::Time /*asked*/,
                            absl::Time /*now*/) const override {
    return stacks_.contains(ToInt(rank)) ? stacks_.at(ToInt(rank)) : Stack();
  }
};

TEST_F(StallInspectorTest, ItWarnsAfterTenSecondsAndThenEveryMinute) {
  EnterBarrier({0, 1}, 600);
  for (const auto& [seconds, warns] :
       {std::pair(9.9, false), {10, true}, {69, false}, {70, true}}) {
    ASSERT_EQ(Tick(seconds), warns ? 2 : 0) << seconds;
    if (!warns) continue;
    EXPECT_EQ(Report(seconds, {Arrived(2), Absent(3)}), absl::OkStatus());
  }
  EXPECT_THAT(outbox_.log,
              ElementsAre(HasSubstr("10 s for:\n  rank 3 (worker:1): has not"),
                          HasSubstr("70 s for:")));
}

TEST_F(StallInspectorTest, ATimeoutBlamesTheAbsentReplicasAndNotTheirWorkers) {
  TimeOut({0});
  const absl::Status error = Report(2, {Arrived(2), Absent(3)});
  EXPECT_EQ(error.code(), absl::StatusCode::kDeadlineExceeded);
  EXPECT_THAT(RanksAtFault(error), ElementsAre(1, 3));
  EXPECT_THAT(error.message(), HasSubstr("has not made the call, or any other\n"
                                         "  rank 0: in barrier #1 at a.py:3"));
}

TEST_F(StallInspectorTest, TheErrorWaitsForTheStackOfALocalReplica) {
  stacks_[1] = std::nullopt;
  TimeOut({0});
  ASSERT_EQ(Report(2, {Arrived(2), Arrived(3)}), absl::OkStatus());
  stacks_[1] = {Stack::State::kFrames,
                {{"queue.py", 9, "get", true}, {"data.py", 11, "load"}}};
  groups_.ReportStalls(At(2.1));
  EXPECT_THAT(groups_.world().error().message(),
              HasSubstr("it is in data.py:11 (`load`):\n"
                        "      queue.py:9 (`get`)\n      data.py:11"));
}

TEST_F(StallInspectorTest, TheBlamePassesToTheRankAtTheEndOfAWait) {
  TimeOut({0, 1});
  const absl::Status error =
      Report(2, {InRecv(2, {3}), InRecv(3, {4})}, Absent(4));
  EXPECT_THAT(RanksAtFault(error), ElementsAre(4));
  EXPECT_THAT(error.message(), Not(HasSubstr("deadlock")));
}

TEST_F(StallInspectorTest, ACycleIsADeadlockEvenBesideAnotherCause) {
  TimeOut({0, 1});
  const absl::Status error =
      Report(2, {InRecv(2, {4}), Absent(3)}, InRecv(4, {2}));
  EXPECT_THAT(RanksAtFault(error), ElementsAre(2, 3, 4));
  EXPECT_THAT(
      error.message(),
      HasSubstr("deadlock: rank 2 waits for rank 4, which waits for rank 2."));
}

TEST_F(StallInspectorTest, ACycleMayPassThroughTheCallItself) {
  TimeOut({0, 1});
  // Ranks 2 and 3 share a row, so this worker has heard of neither.
  const absl::Status error = Report(2, {Arrived(2), InRecv(3, {1})});
  EXPECT_THAT(RanksAtFault(error), ElementsAre(1, 3));
  EXPECT_THAT(error.message(), HasSubstr("deadlock: rank 1 waits for rank 3,"));
}

TEST_F(StallInspectorTest, ACallThatNobodyAwaitsMakesNoDeadlock) {
  TimeOut({0, 1});
  const absl::Status error =
      Report(2, {Arrived(2), InRecv(3, {1}, /*awaited=*/false)});
  EXPECT_THAT(RanksAtFault(error), ElementsAre(3));
  EXPECT_THAT(error.message(), Not(HasSubstr("deadlock")));
}

TEST_F(StallInspectorTest, NorDoWaitsThatBeganAfterTheQuery) {
  TimeOut({0, 1});
  const absl::Status error =
      Report(2.1, {InRecv(2, {4}, true, 0.01), Arrived(3)},
             InRecv(4, {2}, true, 0.02));
  EXPECT_THAT(RanksAtFault(error), ElementsAre(2, 4));
  EXPECT_THAT(error.message(), Not(HasSubstr("deadlock")));
}

TEST_F(StallInspectorTest, AWaitForAnyRankIsNoDeadlockWhileOneIsFree) {
  TimeOut({0, 1});
  const absl::Status error =
      Report(2, {InRecv(2, {0, 4}), Arrived(3)}, Absent(4));
  EXPECT_THAT(RanksAtFault(error), ElementsAre(4));
  EXPECT_THAT(error.message(), Not(HasSubstr("deadlock")));
}

TEST_F(StallInspectorTest, AWaitForAnyRankIsADeadlockIfNoneIsFree) {
  TimeOut({0, 1});
  EXPECT_THAT(Report(2, {InRecv(2, {0, 1}), Arrived(3)}).message(),
              HasSubstr("deadlock"));
}

TEST_F(StallInspectorTest, AWorkerHasHalfASecondToAnswerTheLatestQuery) {
  TimeOut({0, 1});
  ReportFrom(1, 2, {Arrived(2), Arrived(3)});
  --last_query_;
  ReportFrom(2, 2, {Arrived(4)});
  Tick(2.4);
  ASSERT_EQ(groups_.world().error(), absl::OkStatus());
  Tick(2.5);
  EXPECT_THAT(RanksAtFault(groups_.world().error()), ElementsAre(4));
  EXPECT_THAT(groups_.world().error().message(),
              HasSubstr("its worker does not answer"));
}

TEST_F(StallInspectorTest, AWorkerCannotAccuseTheReplicaOfAnother) {
  TimeOut({0, 1});
  EXPECT_THAT(RanksAtFault(Report(2, {Absent(2), Absent(4), Absent(99)})),
              ElementsAre(2));
}

TEST_F(StallInspectorTest, ItAnswersWithWhatEachOfItsReplicasDoes) {
  EnterBarrier({0}, 600);
  stacks_[1] = {Stack::State::kStopped};
  groups_.Receive(WorkerId{2}, 0, StallQuery{7, {.number = 1}}, At(3));
  const auto& report = std::get<StallReport>(outbox_.sent.back().second);
  ASSERT_EQ(report.replicas.size(), 2);
  const Replica& caller = report.replicas[0];
  EXPECT_EQ(caller.call, "barrier #1 at a.py:3");
  ASSERT_EQ(caller.waits.size(), 1);
  EXPECT_THAT(caller.waits[0].ranks, ElementsAre());  // The asker knows.
  EXPECT_EQ(caller.waits[0].age, absl::Seconds(3));
  EXPECT_TRUE(!caller.absent && report.replicas[1].absent);
  EXPECT_THAT(report.replicas[1].place, ElementsAre("is stopped or frozen"));

  groups_.Receive(WorkerId{2}, 0, StallQuery{8, {.number = 2}}, At(3));
  const auto& other = std::get<StallReport>(outbox_.sent.back().second);
  EXPECT_THAT(other.replicas.at(0).waits.at(0).ranks, ElementsAre(1, 2, 3, 4));
}

}  // namespace
}  // namespace muster::collectives
