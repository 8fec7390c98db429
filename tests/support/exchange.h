// A random call of a list that has a root or cuts its tensors, and what it must
// return on each rank.

#pragma once

#include <algorithm>
#include <numeric>
#include <optional>
#include <random>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/canvas.h"
#include "tests/support/reference.h"
#include "tests/support/testbed.h"

namespace muster::test {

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

class Exchange {
 public:
  Exchange(std::vector<int> devices, Kind kind, int64_t bytes, uint64_t seed,
           bool exact)
      : devices_(std::move(devices)),
        size_(std::accumulate(devices_.begin(), devices_.end(), 0)),
        kind_(kind),
        seed_(seed),
        exact_(exact),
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

  // The same, with each list whole in shared memory.
  void RunShared(Group& group) const {
    SCOPED_TRACE(absl::StrCat("kind ", kind_, ", seed ", seed_));
    const Side& mine = ranks_[group.rank()];
    const std::vector<Tensor> inputs = Share(group, mine.inputs);
    const std::vector<Tensor> outputs = ShareBlank(group, mine.expected);
    Lengths sizes;
    ASSERT_OK(
        Call(group, {inputs.begin(), inputs.end()}, outputs, mine.splits, sizes)
            .status());
    for (size_t i = 0; i < inputs.size(); ++i)
      EXPECT_TRUE(Equals(inputs[i], mine.inputs[i]));
    for (size_t i = 0; i < outputs.size(); ++i)
      EXPECT_TRUE(Equals(outputs[i], mine.expected[i]));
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
      parts.push_back(
          RandomArray(dtype, shape, exact_ || hint_ == Hint::kRing, random_));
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
  const bool exact_;
  std::mt19937_64 random_;
  const int root_;
  const int axis_;
  const ReduceOp op_;
  const Hint hint_;
  const bool even_;
  std::vector<Side> ranks_;
};

// Every seventh call has up to `most` bytes, and the rest are much smaller.
// `exact` is as in RandomArray.
inline void RunExchanges(Groups& groups, const std::vector<int>& devices,
                         int64_t most, bool exact = false) {
  std::mt19937_64 random(most + groups.size() * 10 + devices.size());
  for (int i = 0; i < 14 * kKinds && !testing::Test::HasFailure(); ++i) {
    const Exchange exchange(devices, static_cast<Kind>(i % kKinds),
                            i % 7 == 0 ? most : most >> 7, random() % 1'000'000,
                            exact);
    OnEach(groups, [&](Group& group) { exchange.Run(group); });
  }
}

}  // namespace muster::test
