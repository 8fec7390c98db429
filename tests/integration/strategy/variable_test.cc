// Variables, beyond the recorded cases that conformance_test.cc replays.

#include "muster/variable.h"

#include <optional>
#include <random>
#include <string>
#include <vector>

#include "tests/support/canvas.h"
#include "tests/support/reference.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

Strategy OnCpus(int count, Arrangement arrangement = Arrangement::kMirrored) {
  StrategyOptions options = {arrangement};
  for (int slot = 0; slot < count; ++slot) {
    options.devices.push_back(std::to_string(slot));
  }
  return Strategy::Create(options).value();
}

Variable Total(Strategy& strategy, const TensorView& initial) {
  return Variable::Create(strategy, initial,
                          {.synchronization = Synchronization::kOnRead,
                           .aggregation = Aggregation::kSum})
      .value();
}

int IntegerIn(const Variable& variable) {
  return variable.Read().value().values<int>().at(0);
}

TEST(Variables, RankZerosValueCountsEverywhere) {
  const Testbed testbed({.devices = {1, 2}});
  testbed.OnEachWorker([](Strategy& strategy) {
    const int task = strategy.cluster_resolver().task_index;
    Variable variable =
        Variable::Create(strategy, std::vector{10 + task},
                         {.aggregation = Aggregation::kOnlyFirstReplica})
            .value();
    EXPECT_EQ(variable.devices(), strategy.local_devices());
    const TensorView before = variable.Read().value();
    EXPECT_OK(strategy.Run([&](ReplicaContext& replica) {
      EXPECT_EQ(IntegerIn(variable), 10);
      EXPECT_OK(variable.AssignAdd(std::vector{1 + replica.rank()}));
      EXPECT_EQ(IntegerIn(variable), 11);
    }));
    EXPECT_OK(variable.AssignSub(std::vector{5 + task}));
    EXPECT_EQ(IntegerIn(variable), 6);
    EXPECT_EQ(before.values<int>()[0], 10);
  });
}

TEST(Variables, AReadUnderADeviceGivesThatCopy) {
  Strategy strategy = OnCpus(2);
  Variable total = Total(strategy, std::vector{0});
  EXPECT_FALSE(total.trainable());
  EXPECT_OK(strategy.Run([&](ReplicaContext& replica) {
    return total.Assign(std::vector{3 + replica.rank()});
  }));
  EXPECT_EQ(IntegerIn(total), 7);
  const DeviceScope first("/job:worker");
  EXPECT_EQ(IntegerIn(total), 3);
  const DeviceScope second("cpu:1");
  EXPECT_EQ(IntegerIn(total), 4);
  EXPECT_EQ(total.Save().value().values<int>()[0], 7);
  const DeviceScope elsewhere("/task:1");
  EXPECT_TRUE(Failed(total.Read().status(), Code::kInvalidArgument, {},
                     {"no copy of variable 1 on", "task:1/device:CPU:1"}));
}

TEST(Variables, ASavedValueRestoresExactlyOntoAnyNumberOfReplicas) {
  std::vector<Strategy> strategies;
  for (const int count : {3, 1, 7}) strategies.push_back(OnCpus(count));
  std::mt19937_64 random(12);
  for (int i = 1; i <= kDTypes; ++i) {
    const Array value =
        RandomArray(static_cast<DType>(i), {9, 11}, false, random);
    TensorView saved = ViewOf(value);
    for (Strategy& strategy : strategies) {
      Variable total = Total(strategy, saved);
      EXPECT_OK(total.Assign(saved));
      saved = total.Save().value();
      EXPECT_TRUE(Equals(saved, value));
    }
  }
}

TEST(Variables, AddAndSubtractInEveryDtype) {
  Strategy strategy = Strategy::Create().value();
  std::mt19937_64 random(13);
  for (int i = 2; i <= kDTypes; ++i) {
    const auto dtype = static_cast<DType>(i);
    const Array start = RandomArray(dtype, {4, 5}, true, random);
    const Array term = RandomArray(dtype, {5, 4}, true, random);
    const TensorView strided = ViewOf(term).Transpose();
    Variable variable = Variable::Create(strategy, ViewOf(start)).value();
    EXPECT_OK(variable.AssignAdd(strided));
    EXPECT_TRUE(Equals(variable.Read().value(),
                       Reduce({start, ArrayOf(strided)}, ReduceOp::kSum, {2})));
    EXPECT_OK(strategy.Run(
        [&](ReplicaContext&) { return variable.AssignSub(strided); }));
    EXPECT_TRUE(Equals(variable.Read().value(), start));
  }
}

TEST(Variables, ARefusedUpdateChangesNothingAnywhere) {
  const Testbed testbed({.devices = {2, 1}});
  testbed.OnEachWorker([](Strategy& strategy) {
    const bool chief = strategy.cluster_resolver().is_chief;
    const std::vector<int> one = {1};
    const auto create = [&](const std::string& name, Aggregation aggregation) {
      return Variable::Create(strategy, one,
                              {.name = name, .aggregation = aggregation});
    };
    Variable a = create("a", Aggregation::kSum).value();
    Variable b = create("a", Aggregation::kSum).value();
    const auto expect = [&](const std::string& text, auto odd) {
      const absl::Status status = strategy.Run([&](ReplicaContext& replica) {
        return replica.rank() == 1 ? odd() : a.AssignAdd(one);
      });
      EXPECT_TRUE(Failed(status, Code::kInvalidArgument, {1}, {text}));
    };
    expect("int32[2]", [&] { return a.AssignAdd(std::vector{1, 2}); });
    expect("float32[1]", [&] { return a.AssignAdd(std::vector{1.0F}); });
    expect("assign_sub a", [&] { return a.AssignSub(one); });
    expect("assign_add a (variable 2)", [&] { return b.AssignAdd(one); });
    EXPECT_TRUE(Failed(a.Assign(std::vector<int>(chief ? 1 : 2)),
                       Code::kInvalidArgument, {2}));
    EXPECT_TRUE(Failed(
        create("c", chief ? Aggregation::kSum : Aggregation::kNone).status(),
        Code::kInvalidArgument, {2}, {"on write, sum", "on write, none"}));
    EXPECT_FALSE(chief ? create("", Aggregation::kSum).ok()
                       : a.Assign(one).ok());
    EXPECT_EQ(create("", Aggregation::kSum).value().name(), "variable 3");
    EXPECT_OK(strategy.Run([&](ReplicaContext&) {
      EXPECT_EQ(IntegerIn(a), 1);
      EXPECT_EQ(IntegerIn(b), 1);
    }));
  });
}

TEST(Variables, AnUpdateBeforeAFailureReachesEveryCopy) {
  const Testbed testbed({.devices = {1, 2, 1}});
  testbed.OnEachWorker([](Strategy& strategy) {
    const std::vector<int> ones(kMedium, 1);
    Variable variable =
        Variable::Create(strategy, ones, {.aggregation = Aggregation::kSum})
            .value();
    for (int round = 0; round < 12; ++round) {
      const absl::Status status = strategy.Run([&](ReplicaContext& replica) {
        EXPECT_OK(variable.AssignAdd(ones));
        if (replica.rank() == round % 4) return absl::InternalError("oops");
        return variable.AssignAdd(ones);
      });
      EXPECT_TRUE(Failed(status, Code::kInternal, {round % 4}));
      EXPECT_TRUE(variable.Read().value().values<int>() ==
                  std::vector(kMedium, 5 + 4 * round));
    }
  });
}

TEST(Variables, CentralStorageHasOneCopy) {
  Strategy strategy = OnCpus(3, Arrangement::kCentralStorage);
  const std::vector<int> zero = {0};
  Variable sum =
      Variable::Create(strategy, zero, {.aggregation = Aggregation::kSum})
          .value();
  Variable plain = Variable::Create(strategy, zero).value();
  EXPECT_EQ(sum.devices(), std::vector{strategy.local_devices().front()});
  const auto addresses = strategy.Run([&](ReplicaContext& replica) {
    for (int step = 1; step <= 50; ++step) {
      EXPECT_OK(sum.AssignAdd(std::vector{replica.rank()}));
      EXPECT_EQ(IntegerIn(sum), 3 * step);
    }
    EXPECT_TRUE(Failed(plain.Assign(zero), Code::kInvalidArgument, {0, 1, 2},
                       {"needs an aggregation"}));
    EXPECT_OK(
        replica.MergeCall([&] { return plain.AssignAdd(std::vector{4}); }));
    EXPECT_EQ(IntegerIn(plain), 4);
    return sum.Read().value().data();
  });
  for (const std::byte* address : addresses.value().local()) {
    EXPECT_EQ(address, sum.Read().value().data());
  }
}

TEST(Variables, BelongToTheirStrategy) {
  std::optional<Strategy> owner = OnCpus(2);
  Variable variable = Variable::Create(*owner, std::vector{8}).value();
  Strategy other = Strategy::Create().value();
  EXPECT_OK(other.Run([&](ReplicaContext&) {
    for (const absl::Status& status :
         {variable.Read().status(), variable.Assign(std::vector{1}),
          Variable::Create(other, std::vector{1}).status()}) {
      EXPECT_EQ(status.code(), Code::kFailedPrecondition);
    }
  }));
  owner.reset();
  EXPECT_EQ(IntegerIn(variable), 8);
  EXPECT_TRUE(Failed(variable.Assign(std::vector{1}), Code::kFailedPrecondition,
                     {}, {"destroyed"}));
}

}  // namespace
}  // namespace muster::test
