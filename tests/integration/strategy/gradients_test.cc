// Each collective's gradient, against finite differences of the collective.

#include "muster/gradients.h"

#include <cmath>
#include <functional>
#include <random>
#include <vector>

#include "tests/support/canvas.h"
#include "tests/support/reference.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

using Tensors = std::vector<Tensor>;

struct Differentiable {
  // Of one rank's inputs.
  std::function<std::vector<Shape>(int rank)> shapes;
  std::function<absl::StatusOr<Tensors>(Group&, const Tensors& inputs,
                                        std::vector<int64_t>& sizes)>
      forward;
  std::function<absl::StatusOr<Tensors>(Group&, const Tensors& upstream,
                                        const std::vector<int64_t>& sizes)>
      backward;
};

// The replica's own loss, the sum of w sin(y) with weights that differ by rank
// and element. Leaves that loss's gradient in `outputs`.
double TakeLoss(int rank, const Tensors& outputs) {
  std::mt19937_64 random(100 + rank);
  double loss = 0;
  for (const Tensor& output : outputs) {
    for (double& y : output.mutable_values<double>()) {
      const double weight = std::uniform_real_distribution(0.5, 2.0)(random);
      loss += weight * std::sin(y);
      y = weight * std::cos(y);
    }
  }
  return loss;
}

void ExpectFiniteDifferences(Group& group, const Differentiable& call) {
  constexpr double kStep = 1e-5;
  std::mt19937_64 random(group.rank());
  Tensors inputs;
  for (const Shape& shape : call.shapes(group.rank())) {
    inputs.push_back(
        Tensor::CopyOf(
            ViewOf(RandomArray(DType::kFloat64, {shape.begin(), shape.end()},
                               false, random)))
            .value());
  }
  std::vector<int64_t> sizes;
  const Tensors upstream = call.forward(group, inputs, sizes).value();
  TakeLoss(group.rank(), upstream);
  const Tensors gradients = call.backward(group, upstream, sizes).value();
  ASSERT_EQ(gradients.size(), inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    ASSERT_EQ(gradients[i].shape(), inputs[i].shape());
  }

  const auto total_loss = [&] {
    const double own =
        TakeLoss(group.rank(), call.forward(group, inputs, sizes).value());
    return group.AllReduce(std::vector{own}).value().values<double>()[0];
  };
  // All take part while one rank moves one element.
  for (int rank = 0; rank < group.size(); ++rank) {
    const std::vector<Shape> shapes = call.shapes(rank);
    for (size_t i = 0; i < shapes.size(); ++i) {
      for (int64_t at = 0; at < shapes[i][0] * shapes[i][1]; ++at) {
        double unused = 0;
        double& x = rank == group.rank()
                        ? inputs[i].mutable_values<double>()[at]
                        : unused;
        const double middle = x;
        x = middle + kStep;
        const double above = total_loss();
        x = middle - kStep;
        const double below = total_loss();
        x = middle;
        if (rank != group.rank()) continue;
        EXPECT_NEAR(gradients[i].values<double>()[at],
                    (above - below) / (2 * kStep), 1e-7);
      }
    }
  }
}

void ExpectGradient(const Differentiable& call) {
  const Testbed testbed({.devices = {2, 1}});
  Groups groups = testbed.Connect();
  OnEach(groups, [&](Group& group) { ExpectFiniteDifferences(group, call); });
}

// Rank 0 has none of the first tensor.
std::vector<Shape> Ragged(int rank) { return {{2, 2 * rank}, {1, 3 - rank}}; }
std::vector<Shape> Alike(int /*rank*/) { return {{2, 4}, {3, 1}}; }

TEST(Gradients, OfARaggedAllGather) {
  ExpectGradient(
      {Ragged,
       [](Group& group, const Tensors& x, std::vector<int64_t>& sizes) {
         return group.AllGather(x, {.axis = -1, .sizes = &sizes});
       },
       [](Group& group, const Tensors& dy, const std::vector<int64_t>& sizes) {
         return AllGatherGradient(group, dy, -1, sizes);
       }});
}

TEST(Gradients, OfAllReduceAndReduceScatter) {
  for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kMean}) {
    ExpectGradient({Alike,
                    [op](Group& group, const Tensors& x, auto&) {
                      return group.AllReduce(x, {.op = op});
                    },
                    [op](Group& group, const Tensors& dy, const auto&) {
                      return AllReduceGradient(group, dy, op);
                    }});
    ExpectGradient({Alike,
                    [op](Group& group, const Tensors& x, auto&) {
                      return group.ReduceScatter(
                          x,
                          {.axis = 1, .splits = {3, 0, 1, 0, 1, 0}, .op = op});
                    },
                    [op](Group& group, const Tensors& dy, const auto&) {
                      return ReduceScatterGradient(group, dy, 1, op);
                    }});
  }
}

TEST(Gradients, OfBroadcast) {
  ExpectGradient({Alike,
                  [](Group& group, const Tensors& x, auto&) {
                    return group.Broadcast(x, 1);
                  },
                  [](Group& group, const Tensors& dy, const auto&) {
                    return BroadcastGradient(group, dy, 1);
                  }});
}

TEST(Gradients, OfARaggedAllToAll) {
  ExpectGradient(
      {Ragged,
       [](Group& group, const Tensors& x, std::vector<int64_t>& sizes) {
         return group.AllToAll(x, {.axis = 1, .sizes = &sizes});
       },
       [](Group& group, const Tensors& dy, const std::vector<int64_t>& sizes) {
         return AllToAllGradient(group, dy, 1, sizes);
       }});
}

TEST(Gradients, WhatHasNoneIsRefusedOnEveryReplica) {
  const Testbed testbed({.devices = {1, 1}});
  Groups groups = testbed.Connect();
  const std::vector<float> floats = {1, 2};
  OnEach(groups, [&](Group& group) {
    const bool odd = group.rank() == 1;
    EXPECT_TRUE(Failed(
        AllReduceGradient(group, floats, odd ? ReduceOp::kMax : ReduceOp::kSum)
            .status(),
        Code::kUnimplemented, {1}));
    EXPECT_TRUE(
        Failed(ReduceScatterGradient(group, floats, 0,
                                     odd ? ReduceOp::kMean : ReduceOp::kSum)
                   .status(),
               Code::kInvalidArgument, {1}, {"gradient of a mean"}));
    EXPECT_TRUE(
        Failed(ReduceScatterGradient(group, std::vector{1}, 0, ReduceOp::kMean)
                   .status(),
               Code::kInvalidArgument, {0, 1}, {"int32"}));
    EXPECT_TRUE(Failed(AllGatherGradient(group, floats, 0, {}).status(),
                       Code::kInvalidArgument, {0, 1}, {"needs the sizes"}));
  });
}

}  // namespace
}  // namespace muster::test
