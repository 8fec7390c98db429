// The collectives that have a root or cut tensors, against the reference.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <random>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/support/canvas.h"
#include "tests/support/exchange.h"
#include "tests/support/reference.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

class Exchanges : public testing::TestWithParam<std::vector<int>> {
 protected:
  static void RunAll(const cluster::Tuning& tuning, int64_t most) {
    const Testbed testbed({.devices = GetParam(), .tuning = tuning});
    Groups groups = testbed.Connect();
    RunExchanges(groups, GetParam(), most);
  }
};

TEST_P(Exchanges, RandomCalls) { RunAll({}, (kSanitized ? 1 : 4) << 18); }
TEST_P(Exchanges, RandomCallsInTinySegments) { RunAll(kTinySegments, 8 << 10); }

INSTANTIATE_TEST_SUITE_P(Rooted, Exchanges,
                         testing::ValuesIn(std::vector<std::vector<int>>{
                             {1}, {3}, {1, 1}, {1, 1, 1, 1}, {1, 3, 2}}),
                         [](const auto& layout) {
                           return absl::StrJoin(layout.param, "_");
                         });

TEST(Rooted, OnlyTheRootOfAScatterNeedsToKnowItsTensor) {
  const Testbed testbed({.devices = {1, 2}});
  Groups groups = testbed.Connect();
  const Array whole = MakeArray(DType::kInt16, {2, 3}, {1, 2, 3, 4, 5, 6});
  OnEach(groups, [&](Group& group) {
    const TensorView input = group.rank() == 1 ? ViewOf(whole) : TensorView();
    EXPECT_TRUE(Equals(group.Scatter(input, 1, {.axis = -1}).value(),
                       Slice(whole, 1, group.rank(), 1)));
  });
}

TEST(Rooted, Float8IsMovedButNeverReduced) {
  const Testbed testbed({.devices = {1, 1}});
  Groups groups = testbed.Connect();
  std::vector<uint8_t> bits(2 * kMedium);
  std::generate(bits.begin(), bits.end(), std::mt19937(8));
  OnEach(groups, [&](Group& group) {
    for (auto code = static_cast<uint8_t>(DType::kFloat8E4M3FN);
         SizeOf(DType{code}) > 0; ++code) {
      const TensorView whole(bits.data(), DType{code}, {2, kMedium});
      const TensorView own = whole.Slice(0, group.rank(), group.rank() + 1);
      const auto expect = [](const absl::StatusOr<Tensor>& actual,
                             const TensorView& expected) {
        ASSERT_OK(actual.status());
        ASSERT_EQ(actual->dtype(), expected.dtype());
        ASSERT_EQ(actual->shape(), expected.shape());
        EXPECT_TRUE(std::equal(actual->data(),
                               actual->data() + actual->num_bytes(),
                               expected.data()));
      };
      expect(group.AllGather(own), whole);
      expect(group.Scatter(whole, 1), own);
      expect(group.Broadcast(own, 0), whole.Slice(0, 0, 1));
      const AnyFuture sent = group.SendAsync(whole, 1 - group.rank());
      expect(group.Recv(1 - group.rank()), whole);
      for (const absl::Status& status :
           {group.AllReduce(own).status(),
            group.AllReduce(own, {.axis = 0}).status(),
            group.ReduceScatter(whole, {.op = ReduceOp::kMax}).status()}) {
        EXPECT_TRUE(Failed(status, Code::kInvalidArgument, {0, 1},
                           {"float8_", "convert it to a wider float"}));
      }
    }
  });
}

TEST(Rooted, ABroadcastCanFillItsInput) {
  const Testbed testbed({.devices = {2, 1, 1}});
  Groups groups = testbed.Connect();
  std::mt19937_64 random(5);
  for (const int64_t count : {kSmall, kMedium}) {
    const std::vector<Array> parts =
        RandomParts(4, DType::kInt32, {count}, random);
    OnEach(groups, [&](Group& group) {
      std::mt19937_64 own(group.rank());
      Canvas canvas(group, parts[0], own);
      canvas.Write(parts[group.rank()]);
      const Tensor& tensor = canvas.tensor();
      EXPECT_OK(group.Broadcast(tensor, 1, {.out = tensor}).status());
      EXPECT_TRUE(canvas.Holds(parts[1]));
    });
  }
}

TEST(Rooted, AllToAllTakesRaggedPartsAndNoSizes) {
  const Testbed testbed({.devices = {2, 1}});
  Groups groups = testbed.Connect();
  const auto part = [](int from, int to, int64_t scale) {
    std::mt19937_64 random(from * 10 + to);
    return RandomArray(DType::kFloat16, {(from + 2 * to) % 3 * scale, 2}, false,
                       random);
  };
  OnEach(groups, [&](Group& group) {
    for (const int64_t scale : {kSmall, kMedium}) {
      const int rank = group.rank();
      const std::vector<Array> sent = {
          part(rank, 0, scale), part(rank, 1, scale), part(rank, 2, scale)};
      const std::vector<Tensor> received =
          group.AllToAllParts(ViewsOf(sent)).value();
      ASSERT_EQ(received.size(), 3);
      for (int from = 0; from < 3; ++from) {
        EXPECT_TRUE(Equals(received[from], part(from, rank, scale)));
      }
    }
  });
}

// No worker sends much more than the tensor, and none fetches what it has no
// use for.
TEST(Rooted, NoWorkerIsAFunnel) {
  constexpr int64_t kQuarter = 3 << 18;
  constexpr int64_t kWhole = 4 * kQuarter;
  const Testbed testbed({.devices = {1, 1, 1, 1}});
  Groups groups = testbed.Connect();
  const std::vector<int8_t> tensor(kWhole, 1);
  const auto sent_by = [&](auto call) {
    return testbed.TensorBytesSentBy([&] {
      OnEach(groups, [&](Group& group) { EXPECT_OK(call(group).status()); });
    });
  };
  const auto with_root = [](int64_t root, int64_t others) {
    return Lengths{others, others, root, others};
  };
  EXPECT_EQ(sent_by([&](Group& group) { return group.Broadcast(tensor, 2); }),
            with_root(kWhole, 2 * kWhole / 3));
  EXPECT_EQ(sent_by([&](Group& group) { return group.Reduce(tensor, 2); }),
            with_root(3 * kQuarter, kWhole));
  EXPECT_EQ(sent_by([&](Group& group) { return group.Gather(tensor, 2); }),
            with_root(0, kWhole));
  EXPECT_EQ(sent_by([&](Group& group) { return group.Scatter(tensor, 2); }),
            with_root(3 * kQuarter, 0));
  EXPECT_EQ(sent_by([&](Group& group) { return group.ReduceScatter(tensor); }),
            Lengths(4, 3 * kQuarter));
  EXPECT_EQ(sent_by([&](Group& group) { return group.AllToAll(tensor); }),
            Lengths(4, 3 * kQuarter));
}

// Holds it to the bound in docs/collectives.md.
TEST(Compression, HalvesTheTrafficWithinItsBound) {
  constexpr int kWorkers = 3;
  const std::vector<int> devices = {1, 2, 1};
  const Testbed testbed({.devices = devices});
  Groups groups = testbed.Connect();
  std::mt19937_64 random(6);
  const std::vector<Array> parts =
      RandomParts(4, DType::kFloat32, {kMedium}, random);
  const auto reduce = [&](const ReduceOptions& options, Array& result) {
    std::vector<Array> results(4);
    const Lengths sent = testbed.TensorBytesSentBy([&] {
      OnEach(groups, [&](Group& group) {
        results[group.rank()] = ArrayOf(
            group.AllReduce(ViewOf(parts[group.rank()]), options).value());
      });
    });
    result = results[0];
    EXPECT_EQ(std::count(results.begin(), results.end(), result), 4);
    return std::accumulate(sent.begin(), sent.end(), int64_t{0});
  };
  for (const auto& [dtype, unit] :
       {std::pair(DType::kFloat16, 0x1p-11), {DType::kBFloat16, 0x1p-8}}) {
    for (const auto& [hint, op] : {std::pair(Hint::kAuto, ReduceOp::kSum),
                                   {Hint::kAuto, ReduceOp::kMean},
                                   {Hint::kRing, ReduceOp::kSum}}) {
      Array exact;
      Array rough;
      EXPECT_EQ(
          reduce({.op = op, .hint = hint}, exact),
          2 * reduce({.op = op, .hint = hint, .compression = dtype}, rough));
      const double bound =
          std::pow(1 + unit, hint == Hint::kRing ? kWorkers : 2) - 1;
      double worst = 0;
      for (int64_t i = 0; i < kMedium; ++i) {
        double scale = 0;
        for (const Array& part : parts) scale += std::abs(FloatAt(part, i));
        if (op == ReduceOp::kMean) scale /= 4;
        worst = std::max(
            worst, std::abs(FloatAt(rough, i) - FloatAt(exact, i)) / scale);
      }
      EXPECT_LE(worst, bound);
      EXPECT_GT(worst, unit / 2);
    }
  }
}

TEST(Compression, SparesTotalsThatTheCallerNeverSaw) {
  const Testbed testbed({.devices = {1, 1}, .tuning = kTinySegments});
  Groups groups = testbed.Connect();
  const Array batch = MakeArray(DType::kFloat32, {8}, std::vector(8, 4e4));
  const std::vector<int> indices(8, 0);
  OnEach(groups, [&](Group& group) {
    ReduceOptions options = {.op = ReduceOp::kMean,
                             .compression = DType::kFloat16};
    const IndexedSlices rows = {ViewOf(batch), indices, {1}};
    EXPECT_TRUE(AddsUpTo(group.AllReduce(rows, options).value(),
                         MakeArray(DType::kFloat32, {1}, {32e4})));
    options.axis = 0;
    EXPECT_TRUE(Equals(group.AllReduce(ViewOf(batch), options).value(),
                       MakeArray(DType::kFloat32, {}, {4e4})));
  });
}

TEST(Compression, LeavesOtherDtypesExact) {
  const Testbed testbed({.devices = {1, 1}, .tuning = kTinySegments});
  Groups groups = testbed.Connect();
  std::mt19937_64 random(7);
  const std::vector<Array> doubles =
      RandomParts(2, DType::kFloat64, {90}, random);
  OnEach(groups, [&](Group& group) {
    const int rank = group.rank();
    const std::vector<float> floats = {0.5F, 1.0F + 0x1p-12F, 3, 4};
    const std::vector<Tensor> parts =
        group
            .ReduceScatter({ViewOf(doubles[rank]), floats},
                           {.compression = DType::kBFloat16})
            .value();
    EXPECT_TRUE(Equals(parts[0], Slice(Reduce(doubles, ReduceOp::kSum, {1, 1}),
                                       0, 45 * rank, 45)));
    EXPECT_TRUE(Equals(
        parts[1],
        Slice(MakeArray(DType::kFloat32, {4}, {1, 2, 6, 8}), 0, 2 * rank, 2)));
  });
}

}  // namespace
}  // namespace muster::test
