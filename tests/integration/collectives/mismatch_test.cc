// Calls that fail at the roll call. Every replica gets the same error, outputs
// stay untouched, and the group goes on.

#include <algorithm>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "collectives/base/limits.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

using collectives::kMaxCallBytes;
using collectives::kMaxCallsInFlight;
using collectives::kMaxDimensions;
using collectives::kMaxNameBytes;
using collectives::kMaxReasonBytes;
using collectives::kMaxTensorsPerCall;

constexpr uint8_t kMark = 0x5a;

// One replica's side of a call. `memory` is where it may put its output.
using Side = std::function<absl::Status(Group& group, const Tensor& memory)>;

// Takes no room, whatever its shape.
TensorView Repeated(Shape shape, DType dtype = DType::kFloat32) {
  static constexpr double kElement[2] = {1.0 / 3, 2.0 / 3};
  Strides strides(shape.size(), 0);
  return {kElement, dtype, std::move(shape), std::move(strides)};
}

Side Reduces(const Shape& shape, const ReduceOptions& options = {},
             DType dtype = DType::kFloat32) {
  return [=](Group& group, const Tensor& memory) {
    ReduceOptions with_output = options;
    with_output.out = Tensor(memory.mutable_data(), dtype, shape);
    return group.AllReduce(Repeated(shape, dtype), with_output).status();
  };
}

Side ReducesInto(const Shape& output, const std::vector<TensorView>& inputs) {
  return [=](Group& group, const Tensor& memory) {
    return group
        .AllReduce(inputs, {.out = Tensor(memory.mutable_data(),
                                          DType::kFloat32, output)})
        .status();
  };
}

Side ReducesList(const std::vector<TensorView>& inputs) {
  return [=](Group& group, const Tensor&) {
    return group.AllReduce(inputs).status();
  };
}

Side Gathers(const Shape& shape, const GatherOptions& options = {}) {
  return [=](Group& group, const Tensor&) {
    return group.AllGather(Repeated(shape), options).status();
  };
}

Side Broadcasts(const Shape& shape, int root) {
  return [=](Group& group, const Tensor& memory) {
    const Tensor out(memory.mutable_data(), DType::kFloat32, shape);
    return group.Broadcast(Repeated(shape), root, {.out = out}).status();
  };
}

Side ReduceScatters(const Shape& shape, const ScatterOptions& options = {}) {
  return [=](Group& group, const Tensor&) {
    return group.ReduceScatter(Repeated(shape), options).status();
  };
}

Side SendsToAll(const Shape& shape, const ScatterOptions& options = {}) {
  return [=](Group& group, const Tensor&) {
    return group.AllToAll(Repeated(shape), options).status();
  };
}

Side Refuses(const absl::Status& reason) {
  return [=](Group& group, const Tensor&) { return group.Refuse(reason); };
}

struct Dissent {
  Side usual;
  Side odd;
  std::vector<std::string> texts;
  Code code = Code::kInvalidArgument;
};

// `odd` are the ranks that take the odd side.
void ExpectRefusal(Groups& groups, const Dissent& row,
                   const std::vector<int>& odd,
                   const std::vector<int>& at_fault) {
  SCOPED_TRACE(row.texts[0]);
  std::vector<absl::Status> errors(groups.size());
  OnEach(groups, [&](Group& group) {
    const Tensor memory =
        Allocate(group, group.rank() < 2 ? Memory::kShared : Memory::kPlain,
                 {2 << 20}, DType::kUInt8);
    const std::vector<uint8_t> marks(memory.num_bytes(), kMark);
    std::copy(marks.begin(), marks.end(),
              memory.mutable_values<uint8_t>().begin());
    const bool is_odd = std::count(odd.begin(), odd.end(), group.rank()) > 0;
    errors[group.rank()] = (is_odd ? row.odd : row.usual)(group, memory);
    EXPECT_OK(Sum(group, kMedium).Wait());
    EXPECT_TRUE(memory.values<uint8_t>() == marks);
  });
  EXPECT_TRUE(Failed(errors[0], row.code, at_fault, row.texts));
  for (const absl::Status& error : errors) EXPECT_EQ(error, errors[0]);
}

// Gives each rank its turn at the odd side of each row.
void ExpectRefusals(const std::vector<Dissent>& rows) {
  const Testbed testbed({.devices = {1, 2}});
  Groups groups = testbed.Connect();
  for (const Dissent& row : rows) {
    for (int rank = 0; rank < testbed.size(); ++rank) {
      ExpectRefusal(groups, row, {rank}, {rank});
    }
  }
}

TEST(Mismatch, NamesTheReplicaThatDisagrees) {
  const Side barrier = [](Group& group, const Tensor&) {
    return group.Barrier();
  };
  const Side commit = [](Group& group, const Tensor&) {
    return group.Commit(true).status();
  };
  const TensorView three = Repeated({3});
  ExpectRefusals({
      {Reduces({409'600}),
       Reduces({409'598}),
       {"Shape mismatch", "float32[409600]", "float32[409598]"}},
      {Reduces({4}), Reduces({409'600}), {"Shape mismatch", "float32[4]"}},
      {Reduces({409'600}), Reduces({0}), {"Shape mismatch", "float32[0]"}},
      {Reduces({2, 3}), Reduces({3, 2}), {"Shape mismatch", "[2,3]", "[3,2]"}},
      {Reduces({1}), Reduces({}), {"numbers of dimensions"}},
      {Reduces({6}),
       Reduces({6}, {}, DType::kInt32),
       {"Dtype mismatch", "float32[6]", "int32[6]"}},
      {Reduces({6}), Reduces({6}, {}, DType::kBFloat16), {"bfloat16[6]"}},
      {Reduces({6}),
       Reduces({6}, {.op = ReduceOp::kMax}),
       {"op sum", "op max"}},
      {Reduces({6}), Reduces({6}, {.op = ReduceOp::kMean}), {"op mean"}},
      {Reduces({6}), Gathers({6}), {"all_reduce", "all_gather"}},
      {Reduces({6}), barrier, {"all_reduce", "barrier"}},
      {barrier, commit, {"barrier", "commit"}},
      {Reduces({}, {.name = "loss"}),
       Reduces({}, {.name = "acc"}),
       {"\"loss\"", "\"acc\""}},
      {Reduces({6}), Reduces({6}, {.hint = Hint::kRing}), {"hint ring"}},
      {Reduces({6}, {.key = 9}), Reduces({7}, {.key = 9}), {"with key 9"}},
      {ReducesList({three, three}), ReducesList({three}), {"2 tensors"}},
      {ReducesList({three, three}),
       ReducesList({three, Repeated({4})}),
       {"tensor 1 is float32[4]"}},
      {Gathers({3, 2, 10}), Gathers({5, 4, 10}), {"dimension 1 must be equal"}},
      {Gathers({2, 2}), Gathers({2, 2}, {.axis = 1}), {"axis 0", "axis 1"}},
      {Gathers({2}), Gathers({2}, {.padded = true}), {"padded"}},
      {Gathers({2}, {.strict = true}),
       Gathers({3}, {.strict = true}),
       {"dimension 0 must be equal"}},
      {Broadcasts({6}, 0), Broadcasts({6}, 2), {"root 0", "root 2"}},
      {Broadcasts({6}, 1), Broadcasts({409'600}, 1), {"Shape mismatch"}},
      {ReduceScatters({6}), Reduces({6}), {"reduce_scatter", "all_reduce"}},
      {ReduceScatters({6}),
       ReduceScatters({6}, {.splits = {1, 2, 3}}),
       {"even splits", "splits [1,2,3]"}},
      {SendsToAll({6, 2}), SendsToAll({3, 4}), {"dimension 1 must be equal"}},
      {Reduces({6}),
       Reduces({6}, {.compression = DType::kFloat16}),
       {"no compression", "float16 compression"}},
  });
}

TEST(Mismatch, OneBadArgumentReachesEveryReplica) {
  ExpectRefusals({
      {Gathers({1}), Gathers({}), {"scalar"}},
      {Broadcasts({6}, 0), Broadcasts({6}, 3), {"no rank 3"}},
      {SendsToAll({6}), SendsToAll({6}, {.splits = {3, 3}}), {"2 splits"}},
      {SendsToAll({6}),
       SendsToAll({6}, {.splits = {7, -1, 0}}),
       {"[7,-1,0] are not lengths"}},
      {Reduces({}), Reduces({}, {.axis = 0}), {"axis 0 is out of range"}},
      {Reduces({6}),
       Reduces({6}, {.compression = DType::kInt8}),
       {"float16 or bfloat16"}},
      {Gathers({2}), Gathers({2}, {.axis = -2}), {"axis -2 is out of range"}},
      {Reduces({6}), Reduces({6}, {.op = ReduceOp::kXor}), {"\"xor\""}},
      {Reduces({6}), ReducesList({Repeated({-6})}), {"negative dimension"}},
      {Reduces({6}),
       ReducesInto({5}, {Repeated({6})}),
       {"float32[5]", "float32[6]"}},
      {Reduces({409'600}),
       Refuses(absl::NotFoundError("no such shard")),
       {"no such shard"}},
      {Reduces({6}),
       Refuses(absl::UnimplementedError("sparse rows")),
       {"sparse rows"},
       Code::kUnimplemented},
  });
}

TEST(Mismatch, OnATieTheLowestRankIsRight) {
  const Testbed testbed({.devices = {2, 2}});
  Groups groups = testbed.Connect();
  const Dissent row = {Reduces({4}), Reduces({5}), {"Shape mismatch"}};
  ExpectRefusal(groups, row, {0, 3}, {1, 2});
  ExpectRefusal(groups, row, {1, 3}, {1, 3});
  ExpectRefusal(groups, row, {1, 2, 3}, {0});
}

TEST(Mismatch, SaysWhichCallAndWhereTheReplicaRuns) {
  const Testbed testbed({.devices = {2, 1}});
  Groups groups = testbed.Connect();
  ExpectRefusal(
      groups,
      {Gathers({4, 16}),
       Gathers({3, 12}),
       {"Shape mismatch in all_gather #1 (axis 0) of group \"world\": "
        "dimension 1 must be equal.\n"
        "  ranks 0-1: float32[4,16]\n"
        "  rank 2 (worker:1 CPU:0, ",
        absl::StrCat(", pid ", getpid(), "): float32[3,12]")}},
      {2}, {2});
}

TEST(Limits, PastOneEveryReplicaIsRefused) {
  constexpr Code kCode = Code::kResourceExhausted;
  const TensorView half = Repeated({kMaxCallBytes / 8 + 1});
  ExpectRefusals({
      {Reduces({1}),
       ReducesList({Repeated(Shape(kMaxDimensions + 1, 1))}),
       {"65 dimensions", "64"},
       kCode},
      {Reduces({1}),
       Reduces({1}, {.name = std::string(kMaxNameBytes + 1, 'n')}),
       {"1025", "1024"},
       kCode},
      {Reduces({1}),
       ReducesList(std::vector(kMaxTensorsPerCall + 1, Repeated({}))),
       {"65537", "65536"},
       kCode},
      {Reduces({1}),
       ReducesList({Repeated({kMaxCallBytes / 4 + 1})}),
       {absl::StrCat(kMaxCallBytes)},
       kCode},
      {Reduces({1}),
       ReducesList({half, half}),
       {absl::StrCat(kMaxCallBytes)},
       kCode},
  });
}

TEST(Limits, AGatherIsRefusedIfOnlyItsResultIsTooLarge) {
  const Testbed testbed({.devices = {1, 2}});
  Groups groups = testbed.Connect();
  const Side side = Gathers({kMaxCallBytes / 8});
  ExpectRefusal(groups, {side, side, {"the result"}, Code::kResourceExhausted},
                {}, {});
}

TEST(Limits, ACallAtTheLimitsWorks) {
  const Testbed testbed({.devices = {1, 1}});
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& group) {
    std::vector<int32_t> values(kMaxTensorsPerCall);
    std::vector<TensorView> inputs(kMaxTensorsPerCall);
    for (int i = 0; i < kMaxTensorsPerCall; ++i) {
      values[i] = i * (group.rank() + 1);
      inputs[i] = TensorView(&values[i], Shape(i == 0 ? kMaxDimensions : 0, 1));
    }
    const std::vector<Tensor> sums =
        group.AllReduce(inputs, {.name = std::string(kMaxNameBytes, 'n')})
            .value();
    for (int i = 0; i < kMaxTensorsPerCall; ++i) {
      ASSERT_EQ(sums.at(i).values<int32_t>()[0], 3 * i);
    }
  });
}

TEST(Limits, ALongReasonIsCut) {
  const Testbed testbed({.devices = {1, 1}});
  Groups groups = testbed.Connect();
  const AnyFuture barrier = groups[0].BarrierAsync();
  EXPECT_FALSE(
      groups[1].Refuse(absl::InternalError(std::string(32 << 20, 'r'))).ok());
  EXPECT_TRUE(Failed(barrier.Wait(), Code::kInvalidArgument, {1},
                     {std::string(kMaxReasonBytes, 'r')}));
  EXPECT_LT(barrier.Wait().message().size(), 2U * kMaxReasonBytes);
}

// Rank 0 makes `calls` before rank 1 makes any. Returns how many succeed; the
// rest must be refused on both.
int CountAccepted(int calls, int64_t count) {
  const Testbed testbed({.devices = {1, 1}});
  Groups groups = testbed.Connect();
  std::deque<Sum> ahead;
  for (int i = 0; i < calls; ++i) ahead.emplace_back(groups[0], count);
  // The answer shows that the daemon has read all of them.
  EXPECT_OK(groups[0].CountJoiners().status());
  int accepted = 0;
  for (const Sum& sum : ahead) {
    const absl::Status status = Sum(groups[1], count).Wait();
    EXPECT_EQ(sum.Wait().code(), status.code());
    if (status.ok()) {
      ++accepted;
    } else {
      EXPECT_TRUE(Failed(status, Code::kResourceExhausted, {0}, {"in flight"}));
    }
    if (testing::Test::HasFailure()) return accepted;
  }
  ExpectWorking(groups);
  return accepted;
}

TEST(Limits, CallsInFlight) {
  EXPECT_EQ(CountAccepted(kMaxCallsInFlight + 2, 1), kMaxCallsInFlight);
}

// The SDK keeps back the inputs that would fill the daemon's allowance.
TEST(Limits, InputsInFlightNeverReachTheLimitOnBytes) {
  constexpr int64_t kBytes = 64 << 10;
  constexpr int kCalls = collectives::kMaxBytesInFlight / kBytes + 2;
  EXPECT_EQ(CountAccepted(kCalls, kBytes / 4), kCalls);
}

TEST(Limits, DescriptorsInFlight) {
  const Testbed testbed({.devices = {2}});
  Groups groups = testbed.Connect();
  const float* const none = nullptr;
  const std::vector<TensorView> list(
      4096, TensorView(none, Shape(collectives::kMaxDimensions, 0)));
  // Each has more than 2 MiB of dimensions.
  std::vector<Future<std::vector<Tensor>>> ahead;
  ahead.reserve(64);
  while (ahead.size() < 64) ahead.push_back(groups[0].AllReduceAsync(list));
  EXPECT_OK(groups[0].CountJoiners().status());
  for (const auto& call : ahead) {
    const absl::Status status = groups[1].AllReduce(list).status();
    EXPECT_EQ(status, call.Wait());
  }
  EXPECT_OK(ahead.front().Wait());
  EXPECT_TRUE(
      Failed(ahead.back().Wait(), Code::kResourceExhausted, {0}, {"128 MiB"}));
  ExpectWorking(groups);
}

}  // namespace
}  // namespace muster::test
