// Subgroups, by their ranks and by a group key.

#include <algorithm>
#include <deque>
#include <future>
#include <optional>
#include <vector>

#include "collectives/base/limits.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

constexpr absl::Duration kShort = absl::Milliseconds(200);

// Has the members of `ranks` make that subgroup.
Groups SubgroupOf(Groups& parents, const std::vector<int>& ranks) {
  std::vector<std::future<absl::StatusOr<Group>>> made;
  made.reserve(ranks.size());
  for (const int rank : ranks) {
    made.push_back(std::async(std::launch::async, [&, rank] {
      return parents[rank].Subgroup(ranks);
    }));
  }
  Groups groups;
  for (auto& group : made) groups.push_back(group.get().value());
  return groups;
}

std::vector<int> Members(Group& subgroup, int own) {
  const Tensor all = subgroup.AllGather(std::vector{own}).value();
  return {all.values<int>().begin(), all.values<int>().end()};
}

TEST(Subgroups, OverlapAndWorkAtTheSameTime) {
  const Testbed testbed({.devices = {2, 1, 2}});
  Groups groups = testbed.Connect();
  const std::vector<std::vector<int>> sets = {
      {0, 1}, {1, 2, 4}, {0, 2, 3, 4}, {3}, {1, 2, 4}, {0, 1, 2, 3, 4}};
  OnEach(groups, [&](Group& world) {
    Groups mine;
    for (std::vector<int> set : sets) {
      if (std::count(set.begin(), set.end(), world.rank()) == 0) continue;
      mine.push_back(
          world.Subgroup(std::vector(set.rbegin(), set.rend())).value());
      EXPECT_EQ(mine.back().size(), set.size());
      EXPECT_EQ(set.at(mine.back().rank()), world.rank());
      EXPECT_EQ(Members(mine.back(), world.rank()), set);
    }
    // Each replica starts them in an order of its own.
    if (world.rank() % 2 == 1) std::reverse(mine.begin(), mine.end());
    std::deque<Sum> sums;
    for (Group& group : mine) {
      sums.emplace_back(group, 4 * kMedium);
      sums.emplace_back(group, kSmall);
    }
    sums.emplace_back(world, kMedium);
    for (const Sum& sum : sums) EXPECT_OK(sum.Wait());
  });
}

TEST(Subgroups, NestAndNameTheirOwnRanks) {
  const Testbed testbed({.devices = {2, 2}});
  Groups groups = testbed.Connect();
  Groups outer = SubgroupOf(groups, {1, 2, 3});
  Groups inner = SubgroupOf(outer, {0, 2});
  ExpectWorking(inner);
  OnEach(inner, [](Group& group) {
    EXPECT_TRUE(
        Failed(Sum(group, kSmall + group.rank()).Wait(), Code::kInvalidArgument,
               {1}, {"ranks 1, 3 of world", "world rank 3, worker:1 CPU:1"}));
  });
}

TEST(Subgroups, RefuseRanksThatMakeNoSense) {
  const Testbed testbed({.devices = {2}});
  Groups groups = testbed.Connect();
  for (const std::vector<int>& ranks :
       {std::vector<int>(), {1}, {0, 0}, {0, 2}, {-1, 0}}) {
    EXPECT_TRUE(Failed(groups[0].Subgroup(ranks).status(),
                       Code::kInvalidArgument, {0}));
  }
  EXPECT_EQ(groups[0].Subgroup({0})->Reform().status().code(),
            Code::kFailedPrecondition);
  ExpectWorking(groups);
}

TEST(Subgroups, AMemberThatNeverComesIsNamed) {
  const Testbed testbed({.devices = {2, 1}});
  Groups groups = testbed.Connect();
  for (const int absent : {1, 2}) {
    const absl::Status error =
        groups[0].Subgroup({0, absent}, {.timeout = kShort}).status();
    EXPECT_TRUE(Failed(error, Code::kDeadlineExceeded, {absent}));
    ExpectWorking(groups);
    // It hears of that when it does come, and the next try works.
    EXPECT_EQ(groups[absent].Subgroup({0, absent}).status(), error);
    Groups pair = SubgroupOf(groups, {0, absent});
    ExpectWorking(pair);
  }
  ExpectWorking(groups);
}

TEST(Subgroups, ATimeoutOrAnAbortBreaksOnlyItsOwnGroup) {
  const Testbed testbed({.devices = {2, 1}});
  Groups groups = testbed.Connect();
  Groups timed_out = SubgroupOf(groups, {0, 2});
  Groups aborted = SubgroupOf(groups, {1, 2});
  Groups spared = SubgroupOf(groups, {0, 1, 2});
  EXPECT_TRUE(Failed(timed_out[0].Barrier({.timeout = kShort}),
                     Code::kDeadlineExceeded, {1}));
  aborted[0].Abort("enough");
  EXPECT_TRUE(Failed(aborted[1].Barrier(), Code::kCancelled, {0}, {"enough"}));
  ExpectWorking(groups);
  groups[0].Abort("the parent too");
  ExpectWorking(spared);
}

TEST(Subgroups, ADeathBreaksOnlyThoseThatHoldTheDead) {
  Testbed testbed({.devices = {1, 1, 1}});
  Groups groups = testbed.Connect();
  Groups holding = SubgroupOf(groups, {1, 2});
  Groups spared = SubgroupOf(groups, {0, 1});
  const AnyFuture waiting = holding[0].BarrierAsync();
  testbed.Kill(2);
  EXPECT_TRUE(waiting.WaitFor(kNotice));
  EXPECT_TRUE(Failed(waiting.Wait(), Code::kUnavailable, {1}, {"worker:2"}));
  EXPECT_TRUE(Failed(holding[1].Barrier(), Code::kUnavailable, {1}));
  EXPECT_TRUE(
      Failed(groups[0].Subgroup({0, 2}).status(), Code::kUnavailable, {2}));
  ExpectWorking(spared);
}

TEST(Subgroups, WhoLeavesAGroupLeavesItsSubgroupsMadeOrNot) {
  for (const std::vector<int>& devices : {std::vector{3}, {1, 1, 1}}) {
    const Testbed testbed({.devices = devices});
    Groups groups = testbed.Connect();
    Groups parent = SubgroupOf(groups, {0, 1, 2});
    Groups child = SubgroupOf(parent, {0, 1});
    const AnyFuture in_child = child[0].BarrierAsync();
    auto making = std::async(std::launch::async, [&] {
      return parent[2].Subgroup({1, 2}).status();
    });
    parent[1].Close();
    EXPECT_TRUE(Failed(in_child.Wait(), Code::kUnavailable, {1}, {"left"}));
    EXPECT_TRUE(Failed(making.get(), Code::kUnavailable, {1}, {"left"}));
    EXPECT_TRUE(
        Failed(parent[0].Subgroup({0, 1}).status(), Code::kUnavailable, {1}));
    EXPECT_FALSE(child[1].Barrier().ok());
    Groups again = SubgroupOf(groups, {1, 2});
    ExpectWorking(again);
  }
}

TEST(Subgroups, EndWithTheirParentsEpoch) {
  const Testbed testbed({.devices = {2, 1}});
  Groups groups = testbed.Connect();
  Groups old = SubgroupOf(groups, {0, 2});
  OnEach(groups, [](Group& group) { EXPECT_OK(group.Reform().status()); });
  Groups fresh = SubgroupOf(groups, {0, 2});
  for (Group& group : old) {
    EXPECT_TRUE(Failed(group.Barrier(), Code::kUnavailable, {}, {"has ended"}));
  }
  old.clear();
  ExpectWorking(fresh);
}

TEST(Subgroups, MoreThanTheLimitCanComeAndGo) {
  const Testbed testbed({.devices = {1, 1}});
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& world) {
    for (int i = 0; i <= collectives::kMaxSubgroups; ++i) {
      ASSERT_OK(world.Subgroup({0, 1}).status());
    }
  });
  Groups open;
  while (open.size() < collectives::kMaxSubgroups) {
    open.push_back(groups[0].Subgroup({0}).value());
  }
  OnEach(groups, [](Group& world) {
    EXPECT_TRUE(
        Failed(world.Subgroup({0, 1}).status(), Code::kResourceExhausted, {0}));
  });
  open.clear();
  Groups both = SubgroupOf(groups, {0, 1});
  ExpectWorking(both);
}

TEST(Subgroups, WorkWhenAllTryAgainAfterOneAloneWasRefused) {
  const Testbed testbed({.devices = {1, 2}});
  Groups groups = testbed.Connect();
  Groups open;
  while (open.size() < collectives::kMaxSubgroups) {
    open.push_back(groups[1].Subgroup({1}).value());
  }
  EXPECT_TRUE(Failed(groups[1].Subgroup({0, 1, 2}).status(),
                     Code::kResourceExhausted, {1}, {"4096 subgroups open"}));
  open.clear();
  EXPECT_OK(groups[1].CountJoiners().status());  // They have been closed.
  Groups all = SubgroupOf(groups, {0, 1, 2});
  ExpectWorking(all);
}

TEST(Subgroups, WorkWhenAllTryAgainAfterOneAloneTimedOut) {
  const Testbed testbed({.devices = {2, 1}});
  Groups groups = testbed.Connect();
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_TRUE(
        Failed(groups[0].Subgroup({0, 1, 2}, {.timeout = kShort}).status(),
               Code::kDeadlineExceeded, {1, 2}));
  }
  Groups all = SubgroupOf(groups, {0, 1, 2});
  ExpectWorking(all);
}

TEST(Subgroups, AllMembersHearOfABadArgumentInTheParentsRanks) {
  const Testbed testbed({.devices = {2, 1, 1}});
  Groups groups = testbed.Connect();
  Groups parent = SubgroupOf(groups, {1, 2, 3});
  OnEach(parent, [](Group& group) {
    if (group.rank() == 0) return;
    const bool errs = group.rank() == 2;
    EXPECT_TRUE(
        Failed(group.Subgroup(errs ? std::vector{1, 2, 2} : std::vector{1, 2})
                   .status(),
               Code::kInvalidArgument, {2}, {"2 was given twice"}));
    EXPECT_TRUE(Failed(
        group
            .Subgroup({1, 2},
                      {.timeout = errs ? absl::ZeroDuration() : kPatience})
            .status(),
        Code::kInvalidArgument, {2}, {"timeout must be positive"}));
    EXPECT_OK(group.Subgroup({1, 2})->Barrier());
  });
}

TEST(Subgroups, ARefusalIsForgottenOnceTheParentHasGoneOn) {
  const Testbed testbed({.devices = {1, 1}});
  Groups groups = testbed.Connect();
  EXPECT_FALSE(groups[1].Subgroup({0}).ok());
  ExpectWorking(groups);
  EXPECT_TRUE(Failed(groups[0].Subgroup({0, 1}, {.timeout = kShort}).status(),
                     Code::kDeadlineExceeded, {1}));
}

TEST(Subgroups, ATimeoutSaysWhichOtherSubgroupAMemberWaitsFor) {
  for (const std::vector<int>& devices : {std::vector{3}, {1, 1, 1}}) {
    const Testbed testbed({.devices = devices});
    Groups groups = testbed.Connect();
    auto larger = std::async(std::launch::async, [&] {
      return groups[1].Subgroup({0, 1, 2}).status();
    });
    testbed.AwaitCall(1);
    EXPECT_TRUE(Failed(
        groups[0].Subgroup({0, 1}, {.timeout = kShort}).status(),
        Code::kDeadlineExceeded, {0, 1, 2},
        {"deadlock", "it waits to make the subgroup", "world ranks 0-2"}));
    groups[2].Close();
    EXPECT_TRUE(Failed(larger.get(), Code::kUnavailable, {2}));
  }
}

TEST(Assemble, FindsTheMembersOfEachKey) {
  const Testbed testbed({.devices = {2, 2, 1}});
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& world) {
    const bool odd = world.rank() % 2 == 1;
    // A key keeps its members, and may be asked for again.
    for (int round = 0; round < 2; ++round) {
      Group group = world.Assemble(odd ? 100 : -7, odd ? 2 : 3).value();
      EXPECT_EQ(Members(group, world.rank()),
                (odd ? std::vector{1, 3} : std::vector{0, 2, 4}));
      const Sum first(group, kMedium, {.key = group.rank() % 2});
      EXPECT_OK(Sum(group, kMedium, {.key = 1 - group.rank() % 2}).Wait());
      EXPECT_OK(first.Wait());
    }
  });
  EXPECT_TRUE(Failed(groups[0].Assemble(100, 2).status(),
                     Code::kInvalidArgument, {0}, {"one too many"}));
  EXPECT_TRUE(Failed(groups[1].Assemble(100, 3).status(),
                     Code::kInvalidArgument, {1}, {"gave the size 3"}));
}

TEST(Assemble, RefusesConflictingSizes) {
  const Testbed testbed({.devices = {1, 2}});
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& world) {
    if (world.rank() == 1) return;
    EXPECT_TRUE(Failed(world.Assemble(5, world.rank() == 0 ? 2 : 3).status(),
                       Code::kInvalidArgument, {2},
                       {"Size mismatch in group key 5", "group size 3"}));
  });
  for (const int size : {0, 4}) {
    EXPECT_TRUE(Failed(groups[1].Assemble(6, size).status(),
                       Code::kInvalidArgument, {1}));
  }
  ExpectWorking(groups);
}

TEST(Assemble, NeverWaitsInVain) {
  Testbed testbed({.devices = {1, 2}, .separate_resolver = true});
  Groups groups = testbed.Connect();
  EXPECT_TRUE(Failed(groups[1].Assemble(1, 2, absl::Seconds(1)).status(),
                     Code::kDeadlineExceeded, {0, 2}, {"has only rank 1"}));
  auto waiting = std::async(std::launch::async,
                            [&] { return groups[0].Assemble(2, 3).status(); });
  groups[2].Close();
  EXPECT_TRUE(Failed(waiting.get(), Code::kUnavailable, {2}));
  testbed.Kill(kResolver);
  EXPECT_TRUE(Failed(groups[0].Assemble(3, 2, kShort).status(),
                     Code::kDeadlineExceeded, {}, {"resolver"}));
}

}  // namespace
}  // namespace muster::test
