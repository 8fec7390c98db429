// Calls on GPUs that succeed, and the engines that they take.

#include <cmath>
#include <limits>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "tests/gpu/hardware.h"
#include "tests/support/exchange.h"
#include "tests/support/replay.h"
#include "tests/support/trial.h"

namespace muster::test {
namespace {

using testing::HasSubstr;

TestbedOptions OnOneWorker(int replicas) { return WithGpus({replicas}); }

TestbedOptions OnTwoWorkers(int replicas) {
  return replicas == 1 ? WithGpus({1})
                       : WithGpus({replicas / 2, replicas - replicas / 2});
}

// A GPU, then a CPU and a GPU of a second worker, and so on.
TestbedOptions WithCpus(int replicas) {
  TestbedOptions options = WithGpus(std::vector(replicas / 3 + 1, 1));
  if (replicas > 1) options.named_devices.resize(2);
  options.named_devices.back().cpus = replicas / 2;
  return options;
}

// Whether it is a gather, or a plain sum or mean of float32, that has elements.
bool IsForNccl(const Json& call) {
  const std::string op = call.at("op");
  const std::string text = call.dump();
  if (call.contains("error") || call.contains("source") || op == "variable" ||
      absl::StrContains(text, "\"data\":[]"))
    return false;
  return absl::StrContains(op, "gather") ||
         (call.at("axis").is_null() && !absl::StrContains(text, "complex") &&
          absl::StrContains(text, "float32") &&
          (call.at("reduction") == "sum" || call.at("reduction") == "mean"));
}

// NCCL has NaNs of its own, and scales the terms of a mean before it adds them,
// which is exact only for a power of two.
Json AllowingForNccl(Json call) {
  const std::string text = call.dump();
  const auto says = [&text](const char* word) {
    return absl::StrContains(text, word);
  };
  if (says("non_finite"))
    call["tolerance"] = std::numeric_limits<double>::min();
  if (call.at("replicas") == 3 && says("\"mean\"") && !says("\"int")) {
    call["tolerance"] = says("float16") ? 1e-2 : 1e-5;
  }
  return call;
}

void ReplayOnGpus(TestbedOptions (*layout)(int), bool nccl) {
  size_t replayed = 0;
  for (const auto& entry : ReadCases()) {
    const Testbed testbed(layout(entry.first));
    ASSERT_EQ(testbed.size(), entry.first);
    testbed.OnEachWorker([&](Strategy& strategy) {
      for (const Json& call : entry.second) {
        const bool counts =
            nccl && strategy.local_ranks().front() == 0 && IsForNccl(call);
        const int64_t before = counts ? CountEngines(testbed).nccl : 0;
        Replay(strategy, nccl ? AllowingForNccl(call) : call);
        EXPECT_TRUE(!counts || UsedNccl(testbed, before + 1))
            << call.at("name");
      }
    });
    replayed += entry.second.size();
  }
  EXPECT_EQ(replayed, 171);
}

TEST(GpuConformance, OnOneWorker) { ReplayOnGpus(OnOneWorker, /*nccl=*/true); }
TEST(GpuConformance, OnTwoWorkers) {
  ReplayOnGpus(OnTwoWorkers, /*nccl=*/true);
}
TEST(GpuConformance, WithCpus) { ReplayOnGpus(WithCpus, /*nccl=*/false); }

// Sizes are powers of two, and values such that NCCL's order does not show.
TEST(GpuResults, RandomCallsOverNccl) {
  for (const TestbedOptions& options :
       {WithGpus({1}), WithGpus({2}), WithGpus({2, 2})}) {
    const Testbed testbed(options);
    Groups groups = testbed.Connect();
    RunTrials(groups, DeviceCountsOf(options), 1 << 20, /*exact=*/true);
    EXPECT_TRUE(UsedNccl(testbed, 30));
    const int64_t before = CountEngines(testbed).nccl;
    RunExchanges(groups, DeviceCountsOf(options), 1 << 19, /*exact=*/true);
    EXPECT_TRUE(UsedNccl(testbed, before + 25));
  }
}

// Few random lists have only dtypes that NCCL reduces. The first tensor leaves
// the others misaligned in staging memory.
TEST(GpuResults, ListsOfSeveralDtypesAreReducedAndScattered) {
  const TestbedOptions options = WithGpus({2, 2});
  const Testbed testbed(options);
  Groups groups = testbed.Connect();
  std::mt19937_64 random(2);
  for (const std::vector<int64_t>& splits :
       {std::vector<int64_t>{3, 3, 3, 3}, {5, 0, 1, 1}}) {
    const int64_t length =
        std::accumulate(splits.begin(), splits.end(), int64_t{0});
    std::vector<std::vector<Array>> inputs(4);
    std::vector<Array> sums;
    for (const DType dtype :
         {DType::kInt8, DType::kFloat64, DType::kBFloat16, DType::kFloat64}) {
      std::vector<Array> parts;
      parts.reserve(inputs.size());
      for (std::vector<Array>& list : inputs) {
        parts.push_back(list.emplace_back(
            RandomArray(dtype, {3, length}, /*exact=*/true, random)));
      }
      sums.push_back(Reduce(parts, ReduceOp::kSum, DeviceCountsOf(options)));
    }
    OnEach(groups, [&](Group& group) {
      const int rank = group.rank();
      TensorList mine;
      for (const Array& input : inputs[rank])
        mine.push_back(Tensor::CopyOf(ViewOf(input), group.gpu()).value());
      const auto everywhere = group.AllReduce(mine).value();
      const auto at_root = group.Reduce(mine, 2).value();
      const auto shares =
          group.ReduceScatter(mine, {.axis = 1, .splits = splits}).value();
      const int64_t begin =
          std::accumulate(splits.begin(), splits.begin() + rank, int64_t{0});
      for (size_t i = 0; i < sums.size(); ++i) {
        EXPECT_TRUE(Equals(everywhere[i], sums[i]));
        EXPECT_TRUE(Equals(at_root[i],
                           rank == 2 ? sums[i] : Array{DType::kFloat32, {0}}));
        EXPECT_TRUE(Equals(shares[i], Slice(sums[i], 1, begin, splits[rank])));
      }
    });
  }
  EXPECT_TRUE(UsedNccl(testbed, 6));
}

// The CPU engine keeps its promise of the same bits. Odd ranks use gRPC in a
// mix.
TEST(GpuResults, RandomCallsThroughTheHost) {
  TestbedOptions remote = WithGpus({1, 1});
  remote.transport = Transport::kMixed;
  for (TestbedOptions options : {WithCpus(4), remote}) {
    options.tuning.segment_bytes = 20'000;
    const Testbed testbed(options);
    Groups groups = testbed.Connect();
    RunTrials(groups, DeviceCountsOf(options), 1 << 20);
    RunExchanges(groups, DeviceCountsOf(options), 1 << 19);
    EXPECT_EQ(CountEngines(testbed).nccl, 0);
  }
}

TEST(GpuResults, SendsGoBetweenAnyTwoPlaces) {
  const Testbed testbed(WithGpus({2, 1}));
  Groups groups = testbed.Connect();
  std::mt19937_64 random(1);
  // Each bit of `places` says whether one end is on the host.
  for (int places = 0; places < 4; ++places) {
    for (const int64_t count : {0, 5, 200'000}) {
      const std::vector<Array> parts =
          RandomParts(3, DType::kInt16, {count}, random);
      OnEach(groups, [&](Group& group) {
        const int from = (group.rank() + 2) % 3;
        const std::optional<Gpu> source =
            (places & 1) != 0 ? std::nullopt : group.gpu();
        const std::optional<Gpu> target =
            (places & 2) != 0 ? std::nullopt : group.gpu();
        const Tensor mine =
            Tensor::CopyOf(ViewOf(parts[group.rank()]), source).value();
        const AnyFuture sent = group.SendAsync(mine, (group.rank() + 1) % 3);
        const Tensor received =
            group.RecvLike(TensorView().On(target), from).value();
        EXPECT_OK(sent.Wait());
        EXPECT_EQ(received.gpu(), target);
        EXPECT_TRUE(Equals(received, parts[from]));
      });
    }
    // The first worker has an end of all three.
    EXPECT_TRUE(UsedNccl(testbed, 2 * 3));
    EXPECT_LE(CountEngines(testbed).nccl, 2 * 3);
  }
}

TEST(GpuResults, AListMayMixTheHostAndTheGpu) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& group) {
    const std::vector<float> loss = {1.F + static_cast<float>(group.rank())};
    const Tensor gradient =
        Tensor::CopyOf(std::vector{10, 20 * group.rank()}, group.gpu()).value();
    const std::vector<Tensor> sums = group.AllReduce({loss, gradient}).value();
    EXPECT_EQ(sums[0].values<float>()[0], 3);
    EXPECT_EQ(sums[1].gpu(), group.gpu());
    EXPECT_TRUE(Equals(sums[1], MakeArray(DType::kInt32, {2}, {20, 20})));
  });
}

TEST(GpuResults, AMaximumKeepsNanUnlessNcclIsAskedFor) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  const bool has_nccl = CountEngines(testbed).why_not_nccl.empty();
  OnEach(groups, [has_nccl](Group& group) {
    const Tensor x =
        Tensor::CopyOf(std::vector{group.rank() == 0 ? NAN : 2.F}, group.gpu())
            .value();
    const auto max = [&](Hint hint) {
      return FloatAt(
          ArrayOf(
              group.AllReduce(x, {.op = ReduceOp::kMax, .hint = hint}).value()),
          0);
    };
    EXPECT_TRUE(std::isnan(max(Hint::kAuto)));
    EXPECT_EQ(max(Hint::kNccl) == 2, has_nccl);
  });
}

TEST(DoublesEngines, TheDtypeTheReductionAndTheHintChoose) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  const struct {
    DType dtype;
    ReduceOp op;
    Hint hint;
    std::string excuse;  // Empty if NCCL takes it.
  } rows[] = {
      {DType::kFloat32, ReduceOp::kSum, Hint::kAuto, ""},
      {DType::kBFloat16, ReduceOp::kMean, Hint::kNccl, ""},
      {DType::kUInt64, ReduceOp::kMin, Hint::kNccl, ""},
      {DType::kFloat32, ReduceOp::kMax, Hint::kNccl, ""},
      {DType::kFloat32, ReduceOp::kMax, Hint::kAuto, "none"},
      {DType::kFloat32, ReduceOp::kSum, Hint::kRing, "none"},
      {DType::kUInt16, ReduceOp::kSum, Hint::kAuto, "none"},
      {DType::kBool, ReduceOp::kMax, Hint::kNccl, "\"max\" for bool"},
      {DType::kInt16, ReduceOp::kSum, Hint::kNccl, "\"sum\" for int16"},
      {DType::kComplex64, ReduceOp::kSum, Hint::kNccl, "\"sum\" for complex64"},
      {DType::kInt32, ReduceOp::kXor, Hint::kNccl, "\"xor\" for int32"},
      {DType::kInt32, ReduceOp::kMean, Hint::kNccl, "\"mean\" for int32"}};
  for (const auto& row : rows) {
    SCOPED_TRACE(absl::StrCat(NameOf(row.op), " of ", NameOf(row.dtype)));
    const EngineCounts before = CountEngines(testbed);
    testing::internal::CaptureStderr();
    OnEach(groups, [&](Group& group) {
      const Tensor x = group.Empty({3}, row.dtype).value();
      for (int i = 0; i < 2; ++i)
        EXPECT_OK(
            group.AllReduce(x, {.op = row.op, .hint = row.hint}).status());
    });
    const std::string log = testing::internal::GetCapturedStderr();
    EXPECT_EQ(CountEngines(testbed).nccl - before.nccl,
              row.excuse.empty() ? 2 : 0);
    EXPECT_EQ(CountEngines(testbed).cpu - before.cpu,
              row.excuse.empty() ? 0 : 2);
    const bool logs = row.hint == Hint::kNccl && !row.excuse.empty();
    EXPECT_EQ(std::count(log.begin(), log.end(), '\n'), logs ? 1 : 0) << log;
    EXPECT_THAT(
        log, HasSubstr(logs ? "NCCL lacks the reduction " + row.excuse : ""));
  }
}

TEST(DoublesEngines, GroupsThatNcclCannotJoinTakeTheCpuEngine) {
  const auto expect = [](const Testbed& testbed, const std::string& why) {
    Groups groups = testbed.Connect();
    ExpectWorking(groups);
    EXPECT_EQ(CountEngines(testbed).why_not_nccl, why);
    EXPECT_EQ(CountEngines(testbed).nccl, 0);
  };
  expect(Testbed(WithCpus(2)), "rank 1 is on a CPU");
  TestbedOptions sharing = WithGpus({1, 1});
  sharing.named_devices[1] = sharing.named_devices[0];
  expect(Testbed(sharing), "ranks 0 and 1 share one GPU");
  for (const auto& [version, why] :
       {std::pair("22705", "worker:1 has NCCL 2.27.5, and worker:0 has 2.28.9"),
        {"21803", "worker:1 has no NCCL"}}) {
    Testbed testbed(WithGpus({1, 1}));
    const ScopedVariable other("MUSTER_DOUBLES_NCCL_VERSION", version);
    testbed.Restart(1);
    expect(testbed, why);
  }
}

TEST(DoublesEngines, ASubgroupOfGpusUsesNcclAmongCpus) {
  const Testbed testbed(WithCpus(3));
  Groups groups = testbed.Connect();
  OnEach(groups, [&](Group& group) {
    if (!group.gpu()) return;
    Group gpus = group.Subgroup({0, 2}).value();
    EXPECT_OK(Sum(gpus, kMedium).Wait());
    if (group.rank() == 0) {
      EXPECT_EQ(CountEngines(testbed).nccl, 1);
    }
  });
}

}  // namespace
}  // namespace muster::test
