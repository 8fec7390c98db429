// Calls whose input is more than a dense tensor or a list: maps, sparse rows,
// and batches that are reduced along an axis.

#include <cmath>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <variant>
#include <vector>

#include "tests/support/canvas.h"
#include "tests/support/reference.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

// Sparse rows that own their memory.
struct Rows {
  static Rows Random(DType dtype, int64_t count, int64_t dense_rows,
                     int64_t width, std::mt19937_64& random) {
    Rows rows = {
        {dtype, {count, width}},
        {Below(2, random) == 0 ? DType::kInt32 : DType::kInt64, {count}},
        dense_rows};
    // The last row stays empty. Multiples of 3 have exact means.
    for (int64_t i = 0; i < count; ++i) {
      rows.indices.AppendInteger(Below(dense_rows - 1, random));
      for (int64_t j = 0; j < width; ++j) {
        rows.values.AppendFloat(3.0 *
                                static_cast<double>(Below(3, random) - 1));
      }
    }
    return rows;
  }

  IndexedSlices slices() const {
    return {ViewOf(values), ViewOf(indices), {dense_rows, values.shape[1]}};
  }

  Array values;
  Array indices;
  int64_t dense_rows = 0;
};

Array DenseResult(const std::vector<Rows>& by_rank, ReduceOp op) {
  std::vector<Array> parts;
  parts.reserve(by_rank.size());
  for (const Rows& rows : by_rank) {
    parts.push_back(Densify(rows.values, rows.indices, rows.dense_rows));
  }
  return Reduce(parts, op, {static_cast<int>(parts.size())});
}

TEST(Nests, MapsMatchByKeyAndGoAsOneCall) {
  const Testbed testbed({.devices = {1, 2}});
  Groups groups = testbed.Connect();
  std::mt19937_64 random(8);
  const std::vector<Array> loss = RandomParts(3, DType::kFloat64, {}, random);
  const std::vector<Array> acc =
      RandomParts(3, DType::kInt8, {kMedium}, random);
  OnEach(groups, [&](Group& group) {
    const int rank = group.rank();
    std::map<std::string, TensorList> metrics;
    for (const bool first : {true, false}) {
      if (first == (rank == 0)) {
        metrics["loss"] = {ViewOf(loss[rank])};
      } else {
        metrics["acc"] = {ViewOf(acc[rank]), ViewOf(loss[rank])};
      }
    }
    const auto sums = group.AllReduce(metrics).value();
    const Array total = Reduce(loss, ReduceOp::kSum, {1, 2});
    EXPECT_TRUE(Equals(sums.at("loss").at(0), total));
    EXPECT_TRUE(Equals(sums.at("acc").at(0), Reduce(acc, ReduceOp::kSum, {3})));
    EXPECT_TRUE(Equals(sums.at("acc").at(1), total));

    if (rank == 2) metrics["lose"] = metrics.extract("loss").mapped();
    EXPECT_TRUE(Failed(group.AllReduce(metrics).status(),
                       Code::kInvalidArgument, {2},
                       {"all_reduce #2", "\"loss\"", "\"lose\""}));
  });
}

TEST(Sparse, RepeatedAndMissingRowsEqualTheDenseSum) {
  const Testbed testbed({.devices = {1, 2}});
  Groups groups = testbed.Connect();
  const auto rows = [](const std::vector<double>& indices,
                       const std::vector<double>& values) {
    return Rows{MakeArray(DType::kFloat32, {std::ssize(indices), 1}, values),
                MakeArray(DType::kInt64, {std::ssize(indices)}, indices), 7};
  };
  const std::vector<Rows> by_rank = {rows({1, 1, 5}, {1, 2, 4}), rows({5}, {8}),
                                     rows({}, {})};
  OnEach(groups, [&](Group& group) {
    EXPECT_TRUE(
        AddsUpTo(group.AllReduce(by_rank[group.rank()].slices()).value(),
                 MakeArray(DType::kFloat32, {7, 1}, {0, 3, 0, 0, 0, 12, 0})));
  });
}

TEST(Sparse, ListsMixDenseGatheredAndDensifiedTensors) {
  for (const cluster::Tuning& tuning : {cluster::Tuning(), kTinySegments}) {
    const Testbed testbed({.devices = {1, 2}, .tuning = tuning});
    Groups groups = testbed.Connect();
    std::mt19937_64 random(9);
    for (const DType dtype :
         {DType::kFloat32, DType::kBFloat16, DType::kInt32, DType::kFloat64}) {
      std::vector<Rows> few;
      std::vector<Rows> many;
      for (int rank = 0; rank < 3; ++rank) {
        few.push_back(Rows::Random(dtype, rank, 100, 5, random));
        many.push_back(Rows::Random(dtype, 40 * rank, 6, 3, random));
      }
      const std::vector<Array> dense = RandomParts(3, dtype, {2, 9}, random);
      OnEach(groups, [&](Group& group) {
        const int rank = group.rank();
        for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kMean}) {
          const std::vector<Value> results =
              group
                  .AllReduce(std::vector<Value>{few[rank].slices(),
                                                ViewOf(dense[rank]),
                                                many[rank].slices()},
                             {.op = op})
                  .value();
          EXPECT_TRUE(AddsUpTo(std::get<IndexedSlices>(results.at(0)),
                               DenseResult(few, op)));
          EXPECT_TRUE(Equals(std::get<TensorView>(results.at(1)),
                             Reduce(dense, op, {1, 2})));
          EXPECT_TRUE(AddsUpTo(std::get<IndexedSlices>(results.at(2)),
                               DenseResult(many, op)));
        }
      });
    }
  }
}

TEST(Sparse, TakesWhicheverWayMovesFewerBytes) {
  constexpr int64_t kCount = 3000;
  constexpr int64_t kRowBytes = 64 * sizeof(float);
  const Testbed testbed({.devices = {1, 1}});
  Groups groups = testbed.Connect();
  std::mt19937_64 random(10);
  for (const int64_t dense_rows : {128, 16384}) {
    const std::vector<Rows> by_rank = {
        Rows::Random(DType::kFloat32, kCount, dense_rows, 64, random),
        Rows::Random(DType::kFloat32, kCount, dense_rows, 64, random)};
    const Array expected = DenseResult(by_rank, ReduceOp::kSum);
    const std::vector<int64_t> sent = testbed.TensorBytesSentBy([&] {
      OnEach(groups, [&](Group& group) {
        const IndexedSlices sum =
            group.AllReduce(by_rank[group.rank()].slices()).value();
        EXPECT_TRUE(AddsUpTo(sum, expected));
        EXPECT_EQ(sum.indices.num_elements(),
                  dense_rows == 128 ? 127 : 2 * kCount);
      });
    });
    EXPECT_EQ(sent[0],
              std::min(dense_rows * (kRowBytes + 1), kCount * (kRowBytes + 8)));
  }
}

TEST(Sparse, BadRowsReachEveryReplica) {
  const Testbed testbed({.devices = {1, 2}});
  Groups groups = testbed.Connect();
  const std::vector<float> values = {1, 2};
  const std::vector<int> fine = {0, 3};
  const std::vector<int> negative = {0, -1};
  const std::vector<int> one = {0};
  const IndexedSlices usual = {values, fine, {4}};
  const std::vector<std::pair<IndexedSlices, std::string>> rows = {
      {{values, fine, {3}}, "index 3 is out of range"},
      {{values, negative, {4}}, "index -1 is out of range"},
      {{values, fine, {5}}, "dense shapes must be equal"},
      {{values, fine, {4, 2}}, "no rows of the dense shape [4,2]"},
      {{values, one, {4}}, "1 indices"},
      {{values, values, {4}}, "int32 or int64"}};
  OnEach(groups, [&](Group& group) {
    for (const auto& [odd, text] : rows) {
      EXPECT_TRUE(
          Failed(group.AllReduce(group.rank() == 1 ? odd : usual).status(),
                 Code::kInvalidArgument, {1}, {text}));
    }
    const Value mixed = group.rank() == 1 ? Value(values) : Value(usual);
    EXPECT_TRUE(
        Failed(group.AllReduce(mixed).status(), Code::kInvalidArgument, {1}));
    for (const absl::Status& status :
         {group.AllGather(usual).status(), group.Broadcast(usual, 0).status(),
          group.AllReduce(usual, {.op = ReduceOp::kMax}).status()}) {
      EXPECT_TRUE(Failed(status, Code::kUnimplemented, {0, 1, 2}, {"sparse"}));
    }
  });
  ExpectWorking(groups);
}

TEST(AlongAnAxis, AMeanIsWeightedByTheTrueCount) {
  const Testbed testbed({.devices = {1, 1}});
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& group) {
    const std::vector<float> batch =
        group.rank() == 0 ? std::vector<float>{1, 2, 3} : std::vector<float>();
    EXPECT_TRUE(Equals(
        group.AllReduce(batch, {.op = ReduceOp::kMean, .axis = 0}).value(),
        MakeArray(DType::kFloat32, {}, {2})));
  });
}

TEST(AlongAnAxis, EqualsTheReductionOfTheGatheredBatch) {
  const Testbed testbed({.devices = {2, 1}});
  Groups groups = testbed.Connect();
  std::mt19937_64 random(11);
  for (int trial = 0; trial < 4 * (kDTypes - 1); ++trial) {
    const auto dtype = static_cast<DType>(2 + trial / 4);
    const ReduceOp op = trial % 2 == 0 ? ReduceOp::kSum : ReduceOp::kMean;
    const auto axis = static_cast<int>(Below(3, random));
    std::vector<int64_t> shape = {2, 3, 4};
    std::vector<Array> parts;
    for (const int64_t length : {5, 0, 2}) {
      shape[axis] = length;
      parts.push_back(RandomArray(dtype, shape, true, random));
    }
    std::vector<Array> examples(7);
    for (int i = 0; i < 7; ++i) {
      examples[i] = Slice(Gather(parts, axis), axis, i, 1);
    }
    Array expected = Reduce(examples, op, {7});
    expected.shape.erase(expected.shape.begin() + axis);
    OnEach(groups, [&](Group& group) {
      std::mt19937_64 own(trial * 10 + group.rank());
      Canvas input(group, parts[group.rank()], own);
      input.Write(parts[group.rank()]);
      EXPECT_TRUE(Equals(
          group.AllReduce(input.tensor(), {.op = op, .axis = axis}).value(),
          expected));
      const Canvas output(group, expected, own);
      EXPECT_OK(
          group
              .Reduce(input.tensor(), 2,
                      {.op = op, .out = output.tensor(), .axis = axis - 3})
              .status());
      if (group.rank() == 2) {
        EXPECT_TRUE(output.Holds(expected));
      }
    });
  }
}

}  // namespace
}  // namespace muster::test
