// A random all_gather or all_reduce, and what it must return.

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

class Trial {
 public:
  // A gather unless there is an `op`. The first tensor has about `bytes`.
  // `exact` is as in RandomArray.
  Trial(std::vector<int> devices, DType dtype, std::optional<ReduceOp> op,
        int64_t bytes, uint64_t seed, bool exact = false)
      : devices_(std::move(devices)),
        op_(op),
        seed_(seed),
        exact_(exact),
        random_(seed) {
    hint_ = Below(3, random_) == 0 ? Hint::kRing : Hint::kAuto;
    padded_ = Below(3, random_) == 0;
    axis_ = static_cast<int>(Below(6, random_) - 3);
    AddTensor(dtype, bytes);
    for (int64_t more = Below(9, random_) - 4; more > 0; --more) {
      const auto other = static_cast<DType>(1 + Below(kDTypes, random_));
      if (!op || HasMeaning(other, *op)) AddTensor(other, Below(900, random_));
    }
  }

  // Each replica chooses for itself where its tensors lie.
  void Run(Group& group) const {
    SCOPED_TRACE(absl::StrCat("seed ", seed_, ", ",
                              op_ ? NameOf(*op_) : "gather", ", hint ",
                              NameOf(hint_)));
    std::mt19937_64 random(seed_ * 100 + group.rank());
    const bool brings_outputs = Below(3, random) > 0;
    std::vector<Canvas> sources;
    std::vector<std::optional<Canvas>> targets(parts_.size());
    std::vector<TensorView> inputs;
    std::vector<Tensor> outputs;
    for (size_t i = 0; i < parts_.size(); ++i) {
      const Array& mine = parts_[i][group.rank()];
      sources.emplace_back(group, mine, random).Write(mine);
      inputs.push_back(sources[i].tensor());
      if (!brings_outputs) continue;
      const bool in_place =
          op_ && mine.dtype == expected_[i].dtype && Below(2, random) == 0;
      if (!in_place) targets[i].emplace(group, expected_[i], random);
      outputs.push_back(targets[i].value_or(sources[i]).tensor());
    }

    std::vector<int64_t> sizes;
    const absl::StatusOr<std::vector<Tensor>> results =
        op_ ? group.AllReduce(inputs,
                              {.op = *op_, .out = outputs, .hint = hint_})
            : group.AllGather(inputs, {.axis = axis_,
                                       .out = outputs,
                                       .hint = hint_,
                                       .padded = padded_,
                                       .sizes = &sizes});
    ASSERT_OK(results.status());
    ASSERT_EQ(results->size(), parts_.size());
    EXPECT_EQ(sizes, sizes_);
    for (size_t i = 0; i < parts_.size(); ++i) {
      EXPECT_TRUE(brings_outputs
                      ? targets[i].value_or(sources[i]).Holds(expected_[i])
                      : Equals((*results)[i], expected_[i]));
      if (!brings_outputs || targets[i]) {
        EXPECT_TRUE(sources[i].Holds(parts_[i][group.rank()]));
      }
    }
  }

 private:
  std::vector<int64_t> RandomShape(int64_t least_dimensions, int64_t elements) {
    std::vector<int64_t> shape(least_dimensions + Below(3, random_));
    if (shape.empty()) return shape;
    for (size_t i = 1; i < shape.size(); ++i) {
      shape[i] = 1 + Below(5, random_);
      elements /= shape[i];
    }
    shape[0] = Below(20, random_) == 0 ? 0 : elements + 1;
    std::shuffle(shape.begin(), shape.end(), random_);
    return shape;
  }

  void AddTensor(DType dtype, int64_t bytes) {
    const int replicas = std::accumulate(devices_.begin(), devices_.end(), 0);
    const int64_t elements = bytes / WidthOf(dtype);
    std::vector<Array>& parts = parts_.emplace_back(replicas);
    if (op_) {
      const std::vector<int64_t> shape =
          RandomShape(elements > 999 ? 1 : 0, elements);
      for (Array& part : parts) {
        part =
            RandomArray(dtype, shape, exact_ || hint_ == Hint::kRing, random_);
      }
      expected_.push_back(Reduce(parts, *op_, devices_));
      return;
    }
    std::vector<int64_t> shape =
        RandomShape(axis_ < 0 ? -axis_ : axis_ + 1, elements / replicas);
    int64_t& length = shape[axis_ < 0 ? shape.size() + axis_ : axis_];
    const int64_t usual = length;
    for (Array& part : parts) {
      length = Below(2 * usual + 1, random_);
      sizes_.push_back(length);
      part = RandomArray(dtype, shape, false, random_);
    }
    expected_.push_back(Gather(parts, axis_));
  }

  std::vector<int> devices_;
  std::optional<ReduceOp> op_;
  uint64_t seed_;
  bool exact_;
  std::mt19937_64 random_;
  Hint hint_;
  bool padded_;
  int axis_;
  // By tensor, and then by rank.
  std::vector<std::vector<Array>> parts_;
  std::vector<Array> expected_;
  std::vector<int64_t> sizes_;
};

// Tries every reduction of every dtype, and four gathers of each. Every 25th
// call has up to `most` bytes, and the rest are much smaller.
inline void RunTrials(Groups& groups, const std::vector<int>& devices,
                      int64_t most, bool exact = false) {
  std::mt19937_64 random(most + groups.size() * 10 + devices.size());
  int trials = 0;
  for (int i = 1; i <= kDTypes; ++i) {
    const auto dtype = static_cast<DType>(i);
    for (int j = -4; j < kReductions && !testing::Test::HasFailure(); ++j) {
      std::optional<ReduceOp> op;
      if (j >= 0) op = static_cast<ReduceOp>(j);
      if (op && !HasMeaning(dtype, *op)) continue;
      const int64_t bytes = Below(
          ++trials % 25 == 0 ? most : most >> (4 + Below(10, random)) | 64,
          random);
      const Trial trial(devices, dtype, op, bytes, random() % 1'000'000, exact);
      OnEach(groups, [&](Group& group) { trial.Run(group); });
    }
  }
  EXPECT_EQ(trials, 158);
}

}  // namespace muster::test
