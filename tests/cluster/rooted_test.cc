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
#include "tests/cluster/canvas.h"
#include "tests/cluster/reference.h"
#include "tests/cluster/testbed.h"

namespace muster::test {
namespace {

enum class Kind : uint8_t {
  kBroadcast,
  kReduce,
  kGather,
  kScatter,
  kReduceScatter,
  kAllToAll,
};
constexpr int kKinds = 6;

using Lengths = std::vector<int64_t>;

// One random call of a list, and what it must return on each rank.
class Exchange {
 public:
  Exchange(std::vector<int> devices, Kind kind, int64_t bytes, uint64_t seed)
      : devices_(std::move(devices)),
        size_(std::accumulate(devices_.begin(), devices_.end(), 0)),
        kind_(kind),
        seed_(seed),
        random_(seed),
        root_(static_cast<int>(Below(size_, random_))),
        axis_(static_cast<int>(Below(4, random_) - 2)),
        op_(static_cast<ReduceOp>(Below(kReductions, random_))),
        hint_(Below(3, random_) == 0 ? Hint::kRing : Hint::kAuto),
        even_(Below(3, random_) == 0),
        ranks_(size_) {
    for (int64_t left = 1 + Below(3, random_); left > 0;) {
      const auto dtype = static_cast<DType>(1 + Below(kDTypes, random_));
      if (!HasMeaning(dtype, op_)) continue;
      AddTensor(dtype, (--left == 0 ? bytes : 300) / WidthOf(dtype));
    }
  }

  void Run(Group& group) const {
    SCOPED_TRACE(absl::StrCat("kind ", kind_, ", seed ", seed_));
    const Side& mine = ranks_[group.rank()];
    std::mt19937_64 random(seed_ * 100 + group.rank());
    std::vector<Canvas> sources;
    std::vector<Canvas> targets;
    std::vector<TensorView> inputs;
    std::vector<Tensor> outputs;
    for (const Array& input : mine.inputs) {
      sources.emplace_back(group, input, random).Write(input);
      inputs.push_back(sources.back().tensor());
    }
    for (size_t i = 0; seed_ % 2 == 0 && i < mine.expected.size(); ++i) {
      targets.emplace_back(group, mine.expected[i], random);
      outputs.push_back(targets.back().tensor());
    }

    Lengths sizes;
    const auto results = Call(group, inputs, outputs, mine.splits, sizes);
    ASSERT_OK(results.status());
    ASSERT_EQ(results->size(), inputs.size());
    EXPECT_EQ(sizes, mine.sizes);
    for (size_t i = 0; i < inputs.size(); ++i) {
      EXPECT_TRUE(sources[i].Holds(mine.inputs[i]));
      if (mine.expected.empty()) {
        EXPECT_EQ((*results)[i].num_elements(), 0);
      } else {
        EXPECT_TRUE(targets.empty() ? Equals((*results)[i], mine.expected[i])
                                    : targets[i].Holds(mine.expected[i]));
      }
    }
  }

 private:
  // By tensor.
  struct Side {
    std::vector<Array> inputs;
    std::vector<Array> expected;
    Lengths splits;
    Lengths sizes;
  };

  absl::StatusOr<std::vector<Tensor>> Call(Group& group,
                                           const TensorList& inputs,
                                           const std::vector<Tensor>& out,
                                           const Lengths& splits,
                                           Lengths& sizes) const {
    ScatterOptions cut = {
        .axis = axis_, .splits = splits, .out = out, .hint = hint_};
    switch (kind_) {
      case Kind::kBroadcast:
        return group.Broadcast(inputs, root_, {.out = out, .hint = hint_});
      case Kind::kReduce:
        return group.Reduce(inputs, root_,
                            {.op = op_, .out = out, .hint = hint_});
      case Kind::kGather:
        return group.Gather(inputs, root_,
                            {.axis = axis_,
                             .out = out,
                             .hint = hint_,
                             .padded = even_,
                             .sizes = &sizes});
      case Kind::kScatter:
        return group.Scatter(inputs, root_, cut);
      case Kind::kReduceScatter:
        cut.op = op_;
        return group.ReduceScatter(inputs, cut);
      default:
        cut.sizes = &sizes;
        return group.AllToAll(inputs, cut);
    }
  }

  // Cuts a tensor for `cutter`, and returns each rank's part.
  std::vector<Array> Cut(const Array& whole, int axis, int cutter) {
    const int64_t length = whole.shape[axis];
    std::vector<Array> parts;
    int64_t begin = 0;
    for (int rank = 0; rank < size_; ++rank) {
      const int64_t part = even_ ? (length + size_ - 1 - rank) / size_
                           : rank == size_ - 1
                               ? length - begin
                               : Below(length - begin + 1, random_);
      if (!even_) ranks_[cutter].splits.push_back(part);
      parts.push_back(Slice(whole, axis, begin, part));
      begin += part;
    }
    return parts;
  }

  void AddTensor(DType dtype, int64_t elements) {
    Lengths shape(2 + Below(2, random_));
    for (int64_t& length : shape) length = 1 + Below(3, random_);
    const int axis = axis_ + (axis_ < 0 ? static_cast<int>(shape.size()) : 0);
    shape[axis] = Below(elements / 4 + 2, random_);
    const bool ragged = kind_ == Kind::kGather || kind_ == Kind::kAllToAll;
    const int64_t usual = shape[axis];
    std::vector<Array> parts;
    for (Side& side : ranks_) {
      if (ragged) shape[axis] = Below(usual + 1, random_);
      parts.push_back(RandomArray(dtype, shape, hint_ == Hint::kRing, random_));
      side.inputs.push_back(parts.back());
    }
    if (kind_ == Kind::kBroadcast) {
      for (Side& side : ranks_) side.expected.push_back(parts[root_]);
    } else if (kind_ == Kind::kReduce) {
      ranks_[root_].expected.push_back(Reduce(parts, op_, devices_));
    } else if (kind_ == Kind::kGather) {
      Join(parts, axis, ranks_[root_]);
    } else if (kind_ == Kind::kAllToAll) {
      std::vector<std::vector<Array>> received(size_);
      for (int from = 0; from < size_; ++from) {
        const std::vector<Array> sent = Cut(parts[from], axis, from);
        for (int to = 0; to < size_; ++to) received[to].push_back(sent[to]);
      }
      for (int to = 0; to < size_; ++to) Join(received[to], axis, ranks_[to]);
    } else {
      const bool reduces = kind_ == Kind::kReduceScatter;
      const std::vector<Array> shares = Cut(
          reduces ? Reduce(parts, op_, devices_) : parts[root_], axis, root_);
      for (int rank = 0; rank < size_; ++rank) {
        ranks_[rank].expected.push_back(shares[rank]);
        if (reduces) ranks_[rank].splits = ranks_[root_].splits;
      }
    }
  }

  static void Join(const std::vector<Array>& parts, int axis, Side& side) {
    side.expected.push_back(Gather(parts, axis));
    for (const Array& part : parts) side.sizes.push_back(part.shape[axis]);
  }

  const std::vector<int> devices_;
  const int size_;
  const Kind kind_;
  const uint64_t seed_;
  std::mt19937_64 random_;
  const int root_;
  const int axis_;
  const ReduceOp op_;
  const Hint hint_;
  const bool even_;
  std::vector<Side> ranks_;
};

class Exchanges : public testing::TestWithParam<std::vector<int>> {
 protected:
  // Every seventh call has up to `most` bytes, and the rest are much smaller.
  static void RunAll(const cluster::Tuning& tuning, int64_t most) {
    const Testbed testbed({.devices = GetParam(), .tuning = tuning});
    Groups groups = testbed.Connect();
    std::mt19937_64 random(most + testbed.size() * 10 + GetParam().size());
    for (int i = 0; i < 14 * kKinds && !HasFailure(); ++i) {
      const Exchange exchange(GetParam(), static_cast<Kind>(i % kKinds),
                              i % 7 == 0 ? most : most >> 7,
                              random() % 1'000'000);
      OnEach(groups, [&](Group& group) { exchange.Run(group); });
    }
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
