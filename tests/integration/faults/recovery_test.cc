// How groups form, and form again: Connect, Reform, Commit and the resolver.

#include <future>
#include <optional>
#include <utility>
#include <vector>

#include "tests/support/process.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

// Of waits that are meant to run out of time.
constexpr absl::Duration kJoinTimeout =
    absl::Milliseconds(kSanitized ? 1500 : 500);

// The resolver runs alone, so any worker may go.
TestbedOptions Elastic(std::vector<int> devices) {
  return {.devices = std::move(devices),
          .separate_resolver = true,
          .heartbeat_timeout = kHeartbeat};
}

// Expects `groups` to reform into one later epoch of `size` replicas.
void ExpectReform(Groups& groups, int size, std::optional<int> min_size = {}) {
  const int64_t before = groups[0].epoch();
  OnEach(groups, [&](Group& group) {
    ASSERT_OK(group.Reform({.min_size = min_size}).status());
    EXPECT_EQ(group.size(), size);
  });
  EXPECT_GT(groups[0].epoch(), before);
  for (const Group& group : groups) EXPECT_EQ(group.epoch(), groups[0].epoch());
}

void ExpectBroken(Groups& groups, const std::vector<int>& lost) {
  OnEach(groups, [&](Group& group) {
    EXPECT_TRUE(Failed(Sum(group, kSmall).Wait(), Code::kUnavailable, lost));
  });
}

void ExpectJoiners(Groups& groups, int count) {
  for (Group& group : groups) {
    EXPECT_TRUE(
        Eventually([&] { return group.CountJoiners().value() == count; }));
  }
}

void ExpectCommit(Groups& groups, int64_t step) {
  OnEach(groups, [&](Group& group) {
    EXPECT_TRUE(group.Commit(true).value());
    EXPECT_EQ(group.committed(), step);
  });
}

std::vector<int> RanksOf(const Groups& groups) {
  std::vector<int> ranks;
  ranks.reserve(groups.size());
  for (const Group& group : groups) ranks.push_back(group.rank());
  return ranks;
}

TEST(Connect, RanksFollowWorkersAndThenDevices) {
  const Testbed testbed({.devices = {1, 3, 2}});
  const Groups groups = testbed.Connect();
  EXPECT_EQ(RanksOf(groups), (std::vector{0, 1, 2, 3, 4, 5}));
  EXPECT_EQ(groups[3].size(), 6);
  EXPECT_EQ(groups[3].device(), "/job:worker/replica:0/task:1/device:CPU:2");
}

TEST(Connect, NamesWhoeverNeverCame) {
  const Testbed testbed({.devices = {1, 2}});
  const Replica present(testbed.OptionsFor(1));
  testbed.AwaitJoining(1, 1);
  ConnectOptions options = testbed.OptionsFor(0);
  options.timeout = kJoinTimeout;
  const Stopwatch stopwatch;
  EXPECT_TRUE(Failed(Group::Connect(options).status(), Code::kDeadlineExceeded,
                     {2}, {"worker:1"}));
  EXPECT_LT(stopwatch.elapsed(), kJoinTimeout + kNotice);
  EXPECT_EQ(testbed.Connect({1}).back().size(), 3);
}

TEST(Connect, RefusesADeviceThatIsTakenOrUnknown) {
  const Testbed testbed({.devices = {2}});
  Groups groups = testbed.Connect();
  for (const int rank : {0, 1}) {
    ConnectOptions options = testbed.OptionsFor(rank);
    EXPECT_TRUE(Failed(Group::Connect(options).status(), Code::kAlreadyExists,
                       {}, {"CPU:"}));
    options.device = "cpu:7";
    EXPECT_TRUE(Failed(Group::Connect(options).status(), Code::kInvalidArgument,
                       {}, {"7"}));
  }
  ExpectWorking(groups);
}

TEST(Connect, JobsRunInARowOnTheSameDaemons) {
  const Testbed testbed({.devices = {2, 1}});
  for (int job = 0; job < 4; ++job) {
    Groups groups = testbed.Connect();
    ExpectWorking(groups);
    ExpectCommit(groups, 1);
    if (job % 2 == 1) groups[2].Abort("a job that ends badly");
  }
}

TEST(Reform, DoesNotBlameOneThatTimedOutAMomentEarlier) {
  const Testbed testbed({.devices = {1, 1, 1}});
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& group) {
    if (group.rank() == 2) return;
    const absl::Duration timeout =
        absl::Milliseconds(1000 + 300 * group.rank());
    EXPECT_TRUE(Failed(group.Reform({.timeout = timeout}).status(),
                       Code::kDeadlineExceeded, {2}));
  });
}

TEST(Reform, KeepsTheMembersOfAHealthyOrTimedOutGroup) {
  const Testbed testbed({.devices = {2, 1}});
  Groups groups = testbed.Connect();
  ExpectReform(groups, 3);
  ExpectWorking(groups);

  // Nothing of this call may linger in the next epoch.
  EXPECT_TRUE(Failed(Sum(groups[2], kSmall, {.timeout = kJoinTimeout}).Wait(),
                     Code::kDeadlineExceeded, {0, 1}));
  ExpectReform(groups, 3);
  EXPECT_EQ(RanksOf(groups), (std::vector{0, 1, 2}));
  ExpectWorking(groups);
}

TEST(Reform, GoesOnWithoutAReplicaOnlyIfAskedAndThenTakesItBack) {
  Job job({.devices = {2, 2}}, 1);
  job.replica->Kill();
  ExpectBroken(job.groups, {1});
  for (const std::optional<int> min_size : {std::optional<int>(), {4}}) {
    OnEach(job.groups, [&](Group& group) {
      const absl::Status status =
          group.Reform({.min_size = min_size, .timeout = kJoinTimeout})
              .status();
      EXPECT_EQ(status.code(), Code::kDeadlineExceeded) << status;
      EXPECT_FALSE(group.Barrier().ok());
    });
  }

  // All live replicas call, so there is nobody to wait for.
  const Stopwatch stopwatch;
  ExpectReform(job.groups, 3, /*min_size=*/2);
  EXPECT_LT(stopwatch.elapsed(), kNotice);
  EXPECT_EQ(RanksOf(job.groups), (std::vector{0, 1, 2}));
  ExpectJoiners(job.groups, 0);

  job.replica.emplace(job.testbed.OptionsFor(1));
  ExpectJoiners(job.groups, 1);
  ExpectWorking(job.groups);
  ExpectReform(job.groups, 4);
  EXPECT_EQ(job.replica->Answer().value(), 1);
  EXPECT_EQ(RanksOf(job.groups), (std::vector{0, 2, 3}));
  ExpectJoiners(job.groups, 0);
  job.ExpectWorking();
}

TEST(Reform, TakesBackAWholeWorker) {
  Testbed testbed(Elastic({2, 1, 1}));
  Groups groups = testbed.Connect();
  ExpectCommit(groups, 1);
  testbed.Kill(0);
  groups.erase(groups.begin(), groups.begin() + 2);
  ExpectBroken(groups, {0, 1});
  ExpectReform(groups, 2, /*min_size=*/2);
  ExpectWorking(groups);
  ExpectCommit(groups, 2);

  testbed.Restart(0);
  auto returning = std::async(std::launch::async, [&] {
    return testbed.Connect({2, 3});
  });
  ExpectJoiners(groups, 2);
  ExpectReform(groups, 4, /*min_size=*/2);
  for (Group& group : returning.get()) groups.push_back(std::move(group));
  EXPECT_EQ(RanksOf(groups), (std::vector{2, 3, 0, 1}));
  ExpectWorking(groups);
  ExpectCommit(groups, 3);
}

TEST(Reform, GivesALiveReplica5SecondsAndThenLeavesItOut) {
  Job job({.devices = {1, 2}}, 2);
  const Stopwatch stopwatch;
  ExpectReform(job.groups, 2, /*min_size=*/2);
  EXPECT_GT(stopwatch.elapsed(), absl::Seconds(4.9));
  EXPECT_LT(stopwatch.elapsed(), absl::Seconds(5) + kNotice);

  job.replica->Tell("sum", kSmall);
  EXPECT_EQ(job.replica->Answer().status().code(), Code::kUnavailable);
  job.replica->Tell("reform", 1);
  ExpectJoiners(job.groups, 1);
  ExpectWorking(job.groups);
  ExpectReform(job.groups, 3);
  EXPECT_EQ(job.replica->Answer().value(), 2);
  job.ExpectWorking();
}

TEST(Reform, AQuickRestartDoesNotSlipIntoTheOldEpoch) {
  for (const bool whole_worker : {false, true}) {
    Job job(Elastic({1, 1, 1}), 1);
    job.ExpectWorking();
    if (whole_worker) job.testbed.Restart(1);
    job.replica->Kill();
    job.replica.emplace(job.testbed.OptionsFor(1));
    job.replica->Tell("sum", kSmall);
    job.testbed.AwaitJoining(1, 1);

    ExpectBroken(job.groups, {1});
    ExpectReform(job.groups, 3);
    EXPECT_EQ(job.replica->Answer().value(), 1);
    for (const Sum& sum : StartSums(job.groups, kSmall)) EXPECT_OK(sum.Wait());
    EXPECT_OK(job.replica->Answer().status());
  }
}

TEST(Reform, AWorkerThatThawsCannotFormAnEpochOfItsOwn) {
  Job job(Elastic({1, 1, 1}), 0);
  Freeze(job.replica->pid());
  Freeze(job.testbed.pid(0));
  ExpectBroken(job.groups, {0});
  ExpectReform(job.groups, 2, /*min_size=*/1);
  ExpectWorking(job.groups);

  Thaw(job.testbed.pid(0));
  // Until then it could rightly finish the sum whose inputs the others sent it.
  job.testbed.AwaitBreak(0);
  Thaw(job.replica->pid());
  job.replica->Tell("sum", kSmall);
  EXPECT_EQ(job.replica->Answer().status().code(), Code::kUnavailable);
  // Longer than the 5 s for which a reform waits for stragglers.
  job.replica->Tell("reform", 1, absl::Seconds(5) + kJoinTimeout);
  EXPECT_EQ(job.replica->Answer().status().code(), Code::kDeadlineExceeded);
  ExpectWorking(job.groups);

  job.replica->Tell("reform", 1);
  ExpectJoiners(job.groups, 1);
  ExpectReform(job.groups, 3, /*min_size=*/1);
  EXPECT_EQ(job.replica->Answer().value(), 0);
  job.ExpectWorking();
}

TEST(Commit, IsTrueOnlyIfAllSayOkInAHealthyGroup) {
  const Testbed testbed({.devices = {1, 2}});
  Groups groups = testbed.Connect();
  ExpectCommit(groups, 1);
  OnEach(groups, [](Group& group) {
    for (int rank = 0; rank < group.size(); ++rank) {
      EXPECT_FALSE(group.Commit(group.rank() != rank).value());
    }
  });
  ExpectCommit(groups, 2);

  groups[0].Abort("a bad step");
  OnEach(groups, [](Group& group) {
    EXPECT_EQ(group.Barrier().code(), Code::kCancelled);
    EXPECT_FALSE(group.Commit(true).value());
    EXPECT_EQ(group.Reform().value(), 2);
  });
}

TEST(Commit, ADeathBeforeAllHaveVotedCommitsNothing) {
  Job job({.devices = {1, 1, 1}}, 2);
  auto voting = std::async(std::launch::async, [&] {
    OnEach(job.groups, [](Group& group) {
      EXPECT_TRUE(Failed(group.Commit(true).status(), Code::kUnavailable, {2}));
      EXPECT_EQ(group.Reform({.min_size = 2}).value(), 0);
    });
  });
  job.testbed.AwaitCall(0);
  job.testbed.AwaitCall(1);
  job.replica->Kill();
  voting.get();
}

TEST(Commit, AVoterThatMissedTheVerdictLearnsItAtReform) {
  Job job({.devices = {1, 1, 1}}, 2);
  Group& early = job.groups[1];
  // Rank 1's vote reaches worker 0, but rank 2's never reaches worker 1 in
  // time: the call's deadline passes while that daemon is frozen.
  auto vote = std::async(std::launch::async, [&] {
    return early.Commit(true, {.timeout = kJoinTimeout});
  });
  job.testbed.AwaitCall(1, /*worker=*/0);
  job.testbed.AwaitCall(1, /*worker=*/2);
  Freeze(job.testbed.pid(1));
  job.replica->Tell("commit", 1);
  EXPECT_TRUE(job.groups[0].Commit(true).value());
  EXPECT_EQ(job.replica->Answer().value(), 1);
  job.replica->Kill();
  early.Abort("no verdict");
  Thaw(job.testbed.pid(1));

  // Whichever the thawed daemon reads first, the step stands.
  const absl::StatusOr<bool> verdict = vote.get();
  EXPECT_TRUE(verdict.value_or(true));
  OnEach(job.groups, [](Group& group) {
    EXPECT_EQ(group.Reform({.min_size = 2}).value(), 1);
    EXPECT_EQ(group.committed(), 1);
  });
}

TEST(Resolver, WhileItIsDownGroupsRunButCannotReform) {
  for (const bool frozen : {false, true}) {
    Testbed testbed(Elastic({2, 1}));
    Groups groups = testbed.Connect();
    ExpectReform(groups, 3);
    frozen ? Freeze(testbed.pid(kResolver)) : testbed.Kill(kResolver);
    int64_t steps = 0;
    for (const Stopwatch outage; outage.elapsed() < 1.5 * kHeartbeat;) {
      ExpectWorking(groups);
      ExpectCommit(groups, ++steps);
      ASSERT_FALSE(HasFailure());
    }
    OnEach(groups, [](Group& group) {
      EXPECT_TRUE(Failed(group.Reform({.timeout = kJoinTimeout}).status(),
                         Code::kDeadlineExceeded, {}, {"resolver"}));
    });

    frozen ? Thaw(testbed.pid(kResolver)) : testbed.Restart(kResolver);
    ExpectReform(groups, 3);
    ExpectWorking(groups);
    ExpectCommit(groups, steps + 1);
  }
}

TEST(Resolver, WhileItIsDownConnectNamesIt) {
  Testbed testbed(Elastic({1}));
  testbed.Kill(kResolver);
  ConnectOptions options = testbed.OptionsFor(0);
  options.timeout = kJoinTimeout;
  EXPECT_TRUE(Failed(Group::Connect(options).status(), Code::kDeadlineExceeded,
                     {}, {"resolver"}));
  testbed.Restart(kResolver);
  Groups groups = testbed.Connect();
  ExpectWorking(groups);
}

TEST(Resolver, ARestartedOneWaitsForEveryWorkerOfTheNewestView) {
  Testbed testbed(Elastic({1, 1, 1}));
  Groups groups = testbed.Connect();
  testbed.Kill(kResolver);
  testbed.Kill(2);
  groups.pop_back();
  testbed.Restart(kResolver);
  // For all that it knows, worker 2 is cut off and in a later epoch.
  OnEach(groups, [](Group& group) {
    EXPECT_TRUE(Failed(
        group.Reform({.min_size = 1, .timeout = 2 * kHeartbeat}).status(),
        Code::kDeadlineExceeded, {2}, {"worker:2"}));
  });
  testbed.Restart(2);
  ExpectReform(groups, 2, /*min_size=*/1);
  ExpectWorking(groups);
}

}  // namespace
}  // namespace muster::test
