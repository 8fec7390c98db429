// Named jobs on standing daemons.

#include <algorithm>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "muster/v1/status.pb.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

using ::testing::ElementsAre;

std::vector<int> RanksOf(const Groups& groups) {
  std::vector<int> ranks;
  for (const Group& group : groups) ranks.push_back(group.rank());
  return ranks;
}

TEST(Jobs, GivenRanksAreKeptInAnyOrderAcrossWorkers) {
  for (const cluster::Tuning& tuning : {cluster::Tuning(), kTinySegments}) {
    const Testbed testbed({.devices = {3, 3}, .tuning = tuning});
    std::vector<ConnectOptions> replicas;
    for (const int rank : {3, 0, 4, 1, 2}) {
      replicas.push_back(
          testbed.At(1 - rank % 2, {.job = "woven", .size = 5, .rank = rank}));
    }
    Groups groups = JoinAll(replicas);
    EXPECT_THAT(RanksOf(groups), ElementsAre(3, 0, 4, 1, 2));
    ExpectWorking(groups);
    OnEach(groups, [](Group& group) {
      const int rank = group.rank();
      const std::vector<int> own(100, rank);
      const auto row_of = [](const absl::StatusOr<Tensor>& tensor, int step) {
        std::vector<int> row;
        for (int64_t i = 0; i < tensor->num_elements(); i += step)
          row.push_back(tensor->values<int>()[i]);
        return row;
      };
      EXPECT_THAT(row_of(group.AllGather(own), 100),
                  ElementsAre(0, 1, 2, 3, 4));
      EXPECT_THAT(row_of(group.AllToAll(own), 20), ElementsAre(0, 1, 2, 3, 4));
      EXPECT_THAT(row_of(group.ReduceScatter(own), 20), ElementsAre(10));
      EXPECT_THAT(row_of(group.Broadcast(own, 3), 100), ElementsAre(3));
      EXPECT_THAT(row_of(group.Scan(own, {.exclusive = true}), 100),
                  ElementsAre(rank * (rank - 1) / 2));
      EXPECT_THAT(
          row_of(group.SendRecv(own, (rank + 1) % 5, (rank + 4) % 5), 100),
          ElementsAre((rank + 4) % 5));
      Group half = group.Split(rank < 3, -rank).value();
      EXPECT_EQ(row_of(half.AllGather(own, {.stack = true}), 100),
                rank < 3 ? (std::vector{2, 1, 0}) : (std::vector{4, 3}));
      EXPECT_TRUE(
          Failed(group.AllReduce(std::vector<int>(rank == 3 ? 2 : 1)).status(),
                 Code::kInvalidArgument, {3}));
    });
  }
}

TEST(Jobs, AScanWorksInPlaceOnOneWorker) {
  const Testbed testbed(
      {.devices = {3}, .transport = Transport::kSharedMemory});
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& group) {
    const Tensor x = group.Empty({1 << 18}, DType::kInt32).value();
    const Tensor y = group.Empty({1 << 18}, DType::kInt32).value();
    std::ranges::fill(x.mutable_values<int>(), group.rank() + 2);
    ASSERT_OK(
        group.Scan(x, {.op = ReduceOp::kProd, .exclusive = true, .out = y})
            .status());
    EXPECT_EQ(std::ranges::count(y.values<int>(),
                                 std::vector({1, 2, 6})[group.rank()]),
              1 << 18);
  });
}

TEST(Jobs, AssignedRanksGoByWorkerAndFillTheGaps) {
  const Testbed testbed({.devices = {2, 2}});
  const ConnectOptions any = {.job = "mixed", .size = 3};
  EXPECT_THAT(RanksOf(JoinAll({testbed.At(1, any), testbed.At(0, any),
                               testbed.At(1, {.job = "mixed", .rank = 1})})),
              ElementsAre(2, 0, 1));
}

TEST(Jobs, OneThatDoesNotFitIsToldWhoHoldsTheDevices) {
  const Testbed testbed({.devices = {2, 1}});
  const ConnectOptions large = {.job = "large", .size = 2};
  Groups holders = JoinAll({testbed.At(0, large), testbed.At(1, large)});
  const ConnectOptions late = {.job = "late", .size = 2};
  Joining has_a_device = Join(testbed.At(0, late));
  EXPECT_TRUE(Failed(Group::Connect(testbed.At(1, late)).status(),
                     Code::kAlreadyExists, {},
                     {"job \"large\" holds worker:1 CPU:0"}));
  EXPECT_TRUE(Failed(has_a_device.get().status(), Code::kAlreadyExists, {},
                     {"needs 2 devices", "job \"large\" holds worker:0"}));
  EXPECT_TRUE(
      Failed(Group::Connect(testbed.At(0, {.job = "huge", .size = 4})).status(),
             Code::kResourceExhausted, {}, {"the cluster has 3"}));
  ExpectWorking(holders);
  holders.clear();
  Groups again = JoinAll({testbed.At(0, late), testbed.At(1, late)});
  ExpectWorking(again);
}

TEST(Jobs, ANewcomerAtOddsWithTheMembersFailsAlone) {
  const Testbed testbed({.devices = {2, 2}});
  Groups groups = JoinAll({testbed.At(0, {.job = "run", .size = 2, .rank = 1}),
                           testbed.At(1, {.job = "run", .name = "first"})});
  Joining twin = Join(testbed.At(1, {.job = "run", .rank = 1}));
  Joining larger = Join(testbed.At(0, {.job = "run", .size = 3}));
  OnEach(groups, [](Group& group) { EXPECT_OK(group.Reform().status()); });
  EXPECT_TRUE(Failed(twin.get().status(), Code::kInvalidArgument, {1},
                     {"claimed twice"}));
  EXPECT_TRUE(Failed(larger.get().status(), Code::kInvalidArgument, {},
                     {"running with the size 2"}));
  EXPECT_EQ(groups[0].members()[0], "first");
  ExpectWorking(groups);
}

TEST(Jobs, ASlowMemberIsEvictedOnOneMembersWordAndMayComeBack) {
  const Testbed testbed({.devices = {1, 2}});
  Groups groups =
      JoinAll({testbed.At(0, {.job = "run", .size = 3, .name = "a"}),
               testbed.At(1, {.job = "run", .rank = 1, .name = "slow"}),
               testbed.At(1, {.job = "run", .name = "c"})});
  Group slow = std::move(groups[1]);
  groups.erase(groups.begin() + 1);
  OnEach(groups, [](Group& group) {
    ReformOptions options;
    if (group.rank() == 2) options.exclude = {"slow"};
    EXPECT_OK(group.Reform(options).status());
    EXPECT_THAT(group.members(), ElementsAre("a", "c"));
    EXPECT_TRUE(Failed(group.Broadcast(std::vector{1}, "slow").status(),
                       Code::kInvalidArgument, {0, 1},
                       {"no member named \"slow\""}));
  });
  EXPECT_TRUE(Failed(slow.Reform().status(), Code::kUnavailable, {1},
                     {"evicted", "by rank 2"}));
  groups.push_back(std::move(slow));
  OnEach(groups, [](Group& group) { EXPECT_OK(group.Reform().status()); });
  EXPECT_THAT(RanksOf(groups), ElementsAre(0, 2, 1));
}

TEST(Jobs, ARestartedResolverLetsNoSecondRunStartUnderAName) {
  Testbed testbed({.devices = {1, 1}, .separate_resolver = true});
  const ConnectOptions options = {.job = "policy", .min_size = 1};
  Groups groups = JoinAll({testbed.At(0, options)});
  testbed.Kill(kResolver);
  Joining joiner = Join(testbed.At(1, options));
  testbed.AwaitJoining(1, 1);
  testbed.Restart(kResolver);
  ASSERT_TRUE(
      Eventually([&] { return groups[0].CountJoiners().value() == 1; }));
  ASSERT_OK(groups[0].Reform().status());
  groups.push_back(joiner.get().value());
  EXPECT_EQ(groups[1].epoch(), 2);
  ExpectWorking(groups);
}

TEST(Jobs, AOneDeviceStrategyRunsOnAnyDeviceOfTheCluster) {
  const Testbed testbed({.devices = {1, 2}});
  const std::string device = "/job:worker/replica:0/task:1/device:CPU:1";
  const Strategy strategy =
      Strategy::Create({.arrangement = Arrangement::kOneDevice,
                        .devices = {device},
                        .address = testbed.OptionsFor(0).address})
          .value();
  const v1::WorkerStatus status = testbed.StatusOf(1);
  EXPECT_EQ(status.devices(0).state(), v1::DeviceStatus::FREE);
  EXPECT_EQ(status.devices(1).state(), v1::DeviceStatus::MEMBER);
}

}  // namespace
}  // namespace muster::test
