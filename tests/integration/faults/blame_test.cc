// The first cause wins: a replica that reacts to an error is not blamed for it.

#include <future>
#include <vector>

#include "absl/time/clock.h"
#include "tests/support/process.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

const std::vector<std::vector<int>> kThreeRanks = {{3}, {1, 1, 1}, {2, 1}};

// Has two replicas make their subgroup.
Groups PairOf(Group& first, Group& second) {
  const std::vector<int> ranks = {first.rank(), second.rank()};
  auto other =
      std::async(std::launch::async, [&] { return second.Subgroup(ranks); });
  Groups pair;
  pair.push_back(first.Subgroup(ranks).value());
  pair.push_back(other.get().value());
  return pair;
}

TEST(Blame, ASurvivorThatGivesUpWithARecvPendingIsNotBlamed) {
  const std::vector<void (*)(Group&)> reactions = {
      [](Group& group) { group.Close(); },
      [](Group& group) { group.Abort("my partner is gone"); }};
  for (const std::vector<int>& devices : kThreeRanks) {
    for (const auto react : reactions) {
      Job job({.devices = devices}, 2);
      const Future<Tensor> pending = job.groups[1].RecvAsync(0);
      job.replica->Kill();
      const absl::Status first = job.groups[1].Send(TensorView(), 2);
      EXPECT_TRUE(Failed(first, Code::kUnavailable, {2}, {"died"}));
      react(job.groups[1]);
      EXPECT_EQ(job.groups[0].Recv(1).status(), first);
      EXPECT_EQ(job.groups[0].Barrier(), first);
    }
  }
}

TEST(Blame, AnEarlyLeaverIsBlamedAllRoundARing) {
  const Testbed testbed({.devices = {1, 2, 1}});
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& group) {
    if (group.rank() > 0) {
      EXPECT_TRUE(Failed(group.Recv(group.rank() - 1).status(),
                         Code::kUnavailable, {0}, {"before its first call"}));
    }
    group.Close();
  });
}

TEST(Blame, ACallBeforeTheLookAtAnErrorIsNoSignOfRecovery) {
  const Testbed testbed({.devices = {1, 1, 1}});
  Groups groups = testbed.Connect();
  groups[0].Close();
  const Future<Tensor> failed = groups[1].RecvAsync(0);
  EXPECT_TRUE(failed.WaitFor(kPatience));
  const Future<Tensor> letter = groups[2].RecvAsync(1);
  EXPECT_OK(groups[1].Send(std::vector{7}, 2));
  EXPECT_OK(letter.Wait());
  groups[1].Close();
  EXPECT_TRUE(Failed(groups[2].Recv(1).status(), Code::kUnavailable, {0}));
}

TEST(Blame, OneThatHasGoneOnSinceAnErrorAnswersForItself) {
  const Testbed testbed({.devices = {1, 1, 1}});
  Groups groups = testbed.Connect();
  groups[2].Close();
  EXPECT_TRUE(Failed(groups[1].Recv(2).status(), Code::kUnavailable, {2}));
  const std::vector<int> letter = {7};
  const AnyFuture send = groups[0].SendAsync(letter, 1);
  EXPECT_OK(groups[1].Recv(0).status());
  EXPECT_OK(send.Wait());
  groups[1].Close();
  EXPECT_TRUE(Failed(groups[0].Recv(1).status(), Code::kUnavailable, {1}));
}

TEST(Blame, ACauseCrossesFromGroupToGroup) {
  Testbed testbed({.devices = {1, 1, 1}});
  Groups groups = testbed.Connect();
  Groups front = PairOf(groups[0], groups[1]);
  Groups back = PairOf(groups[1], groups[2]);
  testbed.Kill(2);
  EXPECT_TRUE(Failed(back[0].Barrier(), Code::kUnavailable, {1}));
  groups[1].Close();
  EXPECT_TRUE(
      Failed(front[0].Barrier(), Code::kUnavailable, {},
             {"It had been told", "world rank 2", "worker:2 has died"}));
  EXPECT_TRUE(Failed(groups[0].Barrier(), Code::kUnavailable, {2}));
}

TEST(Blame, AnAbortOfASubgroupIsTheCauseInItsParent) {
  const Testbed testbed({.devices = {1, 1, 1}});
  Groups groups = testbed.Connect();
  Groups back = PairOf(groups[1], groups[2]);
  back[1].Abort("the loss is NaN");
  EXPECT_TRUE(Failed(back[0].Barrier(), Code::kCancelled, {1}));
  groups[1].Close();
  EXPECT_TRUE(Failed(groups[0].Barrier(), Code::kUnavailable, {2},
                     {"the loss is NaN"}));
}

TEST(Blame, ADaemonThatEndsAfterItsReplicasIsNoLoss) {
  Testbed testbed({.devices = {1, 1, 1}});
  Groups groups = testbed.Connect();
  groups[2].Close();
  for (const int rank : {0, 1}) EXPECT_FALSE(groups[rank].Recv(2).ok());
  const Future<Tensor> letter = groups[0].RecvAsync(1);
  testbed.Kill(2);
  for (const int worker : {0, 1}) testbed.AwaitUnlinked(worker, 2);
  EXPECT_OK(groups[1].Send(std::vector{7}, 0));
  EXPECT_OK(letter.Wait());
}

TEST(Blame, ATimeoutFollowsTheWaitsToTheAbsent) {
  const Testbed testbed({.devices = {1, 2, 1}});
  Groups groups = testbed.Connect();
  Groups last = PairOf(groups[2], groups[3]);
  const Future<Tensor> second = groups[1].RecvAsync(2);
  const AnyFuture third = last[0].BarrierAsync();
  // A daemon reads each replica's requests in order.
  for (const int rank : {1, 2}) EXPECT_OK(groups[rank].CountJoiners().status());
  EXPECT_TRUE(
      Failed(groups[0].Recv(1, {.timeout = absl::Milliseconds(100)}).status(),
             Code::kDeadlineExceeded, {3},
             {"it waits in recv from rank 2",
              "it waits in barrier #1 of group \"ranks 2-3 of world\""}));
  third.Cancel();
}

TEST(Blame, AWorkerThatWokeInTimeNamesTheOneThatThenDied) {
  constexpr absl::Duration kSilence = absl::Seconds(kSanitized ? 8 : 4);
  Testbed testbed({.devices = {1, 1, 1}, .heartbeat_timeout = kSilence});
  Groups groups = testbed.Connect();
  // Rank 1's daemon sends a pulse and its heartbeats as it wakes from this, so
  // nobody has waited long for them when the real stop begins.
  for (const absl::Duration stop : {kSilence * 0.22, kSilence * 0.82}) {
    Freeze(testbed.pid(1));
    absl::SleepFor(stop);
    Thaw(testbed.pid(1));
    if (stop < kSilence / 2) ExpectWorking(groups);
  }
  testbed.Kill(2);
  for (const int rank : {1, 0}) {
    EXPECT_TRUE(Failed(groups[rank].Barrier(), Code::kUnavailable, {2}));
  }
}

}  // namespace
}  // namespace muster::test
