// Calls that succeed, against the reference.

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/support/canvas.h"
#include "tests/support/reference.h"
#include "tests/support/testbed.h"
#include "tests/support/trial.h"

namespace muster::test {
namespace {

class OnLayout : public testing::TestWithParam<std::vector<int>> {
 protected:
  static void RunTrials(const cluster::Tuning& tuning, int64_t most) {
    const Testbed testbed({.devices = GetParam(), .tuning = tuning});
    Groups groups = testbed.Connect();
    test::RunTrials(groups, GetParam(), most);
  }
};

TEST_P(OnLayout, RandomCalls) { RunTrials({}, (kSanitized ? 1 : 4) << 20); }

TEST_P(OnLayout, RandomCallsInTinySegments) {
  RunTrials(kTinySegments, 32 << 10);
}

INSTANTIATE_TEST_SUITE_P(Results, OnLayout,
                         testing::ValuesIn(std::vector<std::vector<int>>{
                             {1}, {4}, {1, 1}, {1, 1, 1}, {2, 2}, {1, 3, 2}}),
                         [](const auto& layout) {
                           return absl::StrJoin(layout.param, "_");
                         });

TEST(Results, ScalarsFollowTheRulesOfRoundingWrappingAndNaN) {
  constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
  struct Row {
    DType dtype;
    ReduceOp op;
    std::vector<double> by_rank;
    double expected;
  };
  const std::vector<Row> rows = {
      {DType::kFloat32, ReduceOp::kMin, {1, kNaN, 3, 4, 5}, kNaN},
      {DType::kFloat32, ReduceOp::kMax, {1, kNaN, 3, 4, 5}, kNaN},
      {DType::kFloat16, ReduceOp::kMax, {1, kNaN, 3, 4, 5}, kNaN},
      {DType::kFloat64, ReduceOp::kMin, {1, kNaN, 3, 4, 5}, kNaN},
      {DType::kInt8, ReduceOp::kSum, {120, 100, 0, 0, 0}, -36},
      {DType::kFloat16, ReduceOp::kSum, {2048, 1, 1, 0, 0}, 2050},
      {DType::kBFloat16, ReduceOp::kSum, {256, 1, 1, 1, 1}, 260},
      {DType::kFloat16, ReduceOp::kMean, {6e4, 6e4, 6e4, 6e4, 6e4}, 6e4}};
  for (const cluster::Tuning& tuning : {cluster::Tuning(), kTinySegments}) {
    const Testbed testbed({.devices = {2, 1, 2}, .tuning = tuning});
    Groups groups = testbed.Connect();
    OnEach(groups, [&](Group& group) {
      for (const Row& row : rows) {
        // Each value takes its turn on each rank.
        for (int turn = 0; turn < 10; ++turn) {
          const Array mine = MakeArray(
              row.dtype, {}, {row.by_rank[(group.rank() + turn) % 5]});
          const Hint hint = turn < 5 ? Hint::kAuto : Hint::kRing;
          EXPECT_TRUE(
              Equals(group.AllReduce(ViewOf(mine), {.op = row.op, .hint = hint})
                         .value(),
                     MakeArray(row.dtype, {}, {row.expected})))
              << NameOf(row.op) << " in turn " << turn;
        }
      }
    });
  }
}

TEST(Results, GathersRaggedAndEmptyParts) {
  struct Row {
    int axis;
    std::vector<std::vector<int64_t>> shapes;
  };
  const std::vector<Row> rows = {{0, {{416, 16}, {536, 16}}},
                                 {1, {{2, 1, 3}, {2, 4, 3}}},
                                 {0, {{1, 0, 2}, {1, 0, 2}}},
                                 {1, {{1, 0, 2}, {1, 0, 2}}},
                                 {0, {{0, 4}, {3, 4}}}};
  const Testbed testbed({.devices = {1, 1}});
  Groups groups = testbed.Connect();
  std::mt19937_64 random(1);
  for (const Row& row : rows) {
    const std::vector<Array> parts = {
        RandomArray(DType::kFloat32, row.shapes[0], false, random),
        RandomArray(DType::kFloat32, row.shapes[1], false, random)};
    OnEach(groups, [&](Group& group) {
      std::vector<int64_t> sizes;
      EXPECT_TRUE(Equals(group
                             .AllGather(ViewOf(parts[group.rank()]),
                                        {.axis = row.axis, .sizes = &sizes})
                             .value(),
                         Gather(parts, row.axis)));
      EXPECT_EQ(sizes, (std::vector{row.shapes[0][row.axis],
                                    row.shapes[1][row.axis]}));
    });
  }
}

TEST(Results, PaddingTravelsOnlyOnRequest) {
  constexpr int64_t kLong = 1 << 20;
  const Testbed testbed({.devices = {1, 1}});
  Groups groups = testbed.Connect();
  std::mt19937_64 random(2);
  const std::vector<Array> parts = {
      RandomArray(DType::kInt8, {kLong}, false, random),
      RandomArray(DType::kInt8, {0}, false, random)};
  for (const bool padded : {false, true}) {
    const std::vector<int64_t> sent = testbed.TensorBytesSentBy([&] {
      OnEach(groups, [&](Group& group) {
        EXPECT_TRUE(Equals(
            group.AllGather(ViewOf(parts[group.rank()]), {.padded = padded})
                .value(),
            parts[0]));
      });
    });
    EXPECT_EQ(sent, (std::vector{kLong, padded ? kLong : 0}));
  }
}

TEST(Results, BitsDoNotDependOnSizeOrBatching) {
  const std::vector<int> devices = {1, 3, 2};
  const Testbed testbed({.devices = devices});
  Groups groups = testbed.Connect();
  std::mt19937_64 random(3);
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    const std::vector<Array> small = RandomParts(6, dtype, {101}, random);
    const std::vector<Array> large = RandomParts(6, dtype, {kMedium}, random);
    const Array first = Reduce(small, ReduceOp::kSum, devices);
    const Array second = Reduce(large, ReduceOp::kSum, devices);
    OnEach(groups, [&](Group& group) {
      const std::vector<Array> mine = {small[group.rank()],
                                       large[group.rank()]};
      EXPECT_TRUE(Equals(group.AllReduce(ViewOf(mine[0])).value(), first));
      EXPECT_TRUE(Equals(group.AllReduce(ViewOf(mine[1])).value(), second));
      const std::vector<Tensor> listed = group.AllReduce(ViewsOf(mine)).value();
      EXPECT_TRUE(Equals(listed.at(0), first));
      EXPECT_TRUE(Equals(listed.at(1), second));
      EXPECT_TRUE(Equals(group.AllReduce(ViewOf(Gather(mine, 0))).value(),
                         Gather({first, second}, 0)));
    });
  }
}

TEST(Results, ARingGivesEveryReplicaTheSameBits) {
  const std::vector<int> devices = {1, 3, 2};
  const Testbed testbed({.devices = devices});
  Groups groups = testbed.Connect();
  std::mt19937_64 random(4);
  const std::vector<Array> parts =
      RandomParts(6, DType::kFloat32, {kMedium}, random);
  std::vector<std::vector<float>> sums(6, std::vector<float>(kMedium));
  OnEach(groups, [&](Group& group) {
    EXPECT_OK(
        group
            .AllReduce(ViewOf(parts[group.rank()]),
                       {.out = Tensor(sums[group.rank()]), .hint = Hint::kRing})
            .status());
  });
  EXPECT_EQ(std::count(sums.begin(), sums.end(), sums[0]), 6);
  const Array direct = Reduce(parts, ReduceOp::kSum, devices);
  EXPECT_TRUE(std::equal(
      sums[0].begin(), sums[0].end(), ViewOf(direct).values<float>().begin(),
      [](float a, float b) { return std::abs(a - b) < 1e-5; }));
}

TEST(Results, ManyCallsInFlightMatchByOrderOrByKey) {
  constexpr int kCalls = 400;
  const Testbed testbed({.devices = {1, 3, 2}});
  Groups groups = testbed.Connect();
  OnEach(groups, [&](Group& group) {
    std::vector<int> keys(kCalls);
    std::iota(keys.begin(), keys.end(), -kCalls / 2);
    std::shuffle(keys.begin(), keys.end(), std::mt19937_64(group.rank()));
    std::deque<Sum> sums;
    for (int i = 0; i < kCalls; ++i) {
      const Memory memory =
          (i + group.rank()) % 7 == 0 ? Memory::kShared : Memory::kPlain;
      sums.emplace_back(group, i % 40 == 0 ? kMedium + i : i, CallOptions(),
                        memory);
      sums.emplace_back(group, keys[i] % 40 == 0 ? kMedium : kCalls + keys[i],
                        CallOptions{.key = keys[i]}, memory);
    }
    for (; !sums.empty(); sums.pop_back()) ASSERT_OK(sums.back().Wait());
  });
}

TEST(Results, LargeKeyedCallsInCrossedOrderDoNotBlockEachOther) {
  const Testbed testbed({.devices = {2, 1}});
  Groups groups = testbed.Connect();
  OnEach(groups, [&](Group& group) {
    std::deque<Sum> sums;
    for (int i = 0; i < 3; ++i) {
      sums.emplace_back(group, kLarge / 4,
                        CallOptions{.key = (group.rank() + i) % 3});
    }
    for (const Sum& sum : sums) EXPECT_OK(sum.Wait());
  });
}

TEST(Results, AKeyCanBeUsedAgainWithAnotherShape) {
  const Testbed testbed({.devices = {2, 1}});
  Groups groups = testbed.Connect();
  const std::vector<int64_t> counts = {kSmall, kMedium, 0, kMedium + 1, 3};
  OnEach(groups, [&](Group& group) {
    const CallOptions options = {.key = 100};
    for (const int64_t count : counts)
      EXPECT_OK(Sum(group, count, options).Wait());
    // Unfinished calls of one key match first in, first out.
    std::deque<Sum> sums;
    for (const int64_t count : counts) sums.emplace_back(group, count, options);
    for (const Sum& sum : sums) EXPECT_OK(sum.Wait());
  });
}

TEST(Results, ThirtyTwoDaemons) {
  const std::vector<int> devices(32, 1);
  const Testbed testbed({.devices = devices, .heartbeat_timeout = kPatience});
  Groups groups = testbed.Connect();
  ExpectWorking(groups);
  for (int seed = 0; seed < 12; ++seed) {
    std::optional<ReduceOp> op;
    if (seed % 2 == 0) op = ReduceOp::kSum;
    const Trial trial(devices, DType::kFloat32, op, int64_t{100} << seed, seed);
    OnEach(groups, [&](Group& group) { trial.Run(group); });
  }
}

}  // namespace
}  // namespace muster::test
