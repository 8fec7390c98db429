// Iterators that feed a strategy's replicas.

#include "muster/input.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <vector>

#include "tests/support/testbed.h"

namespace muster::test {
namespace {

using Steps = std::vector<std::vector<int64_t>>;

// Example i has the label i, and the features 2i and 2i + 1.
struct Examples {
  Examples(int first, int count) : labels(count), features(2 * count) {
    std::iota(labels.begin(), labels.end(), first);
    std::iota(features.begin(), features.end(), 2 * first);
  }

  Dataset InBatchesOf(int64_t size) const {
    return InBatches(
        {TensorView(features.data(), {std::ssize(labels), 2}), labels}, size);
  }

  std::vector<int> labels;
  std::vector<double> features;
};

// Returns each step's rows by rank, and adds the labels to `seen` in rank
// order.
Steps Drain(Strategy& strategy, Iterator& iterator, std::vector<int>& seen) {
  Steps steps;
  while (const auto batches = iterator.Next().value()) {
    const std::vector<Tensor> all =
        strategy.Gather(*batches, {.sizes = &steps.emplace_back()}).value();
    steps.back().resize(strategy.size());
    for (int64_t i = 0; i < all[1].num_elements(); ++i) {
      seen.push_back(all[1].values<int>()[i]);
      EXPECT_EQ(all[0].values<double>().at(2 * i + 1), 2 * seen.back() + 1);
    }
  }
  return steps;
}

TEST(Input, ShardsGlobalBatchesAndCanStartAgain) {
  const Testbed testbed({.devices = {1, 2}});
  const Examples examples(0, 11);
  testbed.OnEachWorker([&](Strategy& strategy) {
    Iterator iterator = Iterator::Sharded(strategy, examples.InBatchesOf(5));
    EXPECT_TRUE(iterator.Next().value());
    for (int pass = 0; pass < 2; ++pass) {
      iterator.Restart();
      std::vector<int> seen;
      EXPECT_EQ(Drain(strategy, iterator, seen),
                (Steps{{2, 2, 1}, {2, 2, 1}, {1, 0, 0}}));
      EXPECT_EQ(seen, examples.labels);
      EXPECT_FALSE(iterator.Next().value());
    }
    const Examples none(0, 0);
    EXPECT_FALSE(
        Iterator::Sharded(strategy, none.InBatchesOf(5)).Next().value());
  });
}

TEST(Input, PipelinesThatRunOutGetEmptyBatches) {
  const Testbed testbed({.devices = {1, 2, 1}});
  testbed.OnEachWorker([](Strategy& strategy) {
    const int pipeline = strategy.input_context().pipeline_id;
    const Examples examples(10 * pipeline, 5 * std::min(pipeline, 1));
    Iterator iterator = Iterator::PerPipeline(
        strategy, examples.InBatchesOf(
                      strategy.input_context().PerReplicaBatchSize(8).value()));
    for (int pass = 0; pass < 2; ++pass) {
      std::vector<int> seen;
      EXPECT_EQ(Drain(strategy, iterator, seen),
                (Steps{{0, 2, 2, 2}, {0, 1, 0, 2}, {0, 0, 0, 1}}));
      EXPECT_EQ(seen, (std::vector{10, 11, 12, 13, 20, 21, 14, 22, 23, 24}));
      iterator.Restart();
    }
  });
}

TEST(Input, TroubleInOneProcessReachesAll) {
  const Testbed testbed({.devices = {2, 1}});
  testbed.OnEachWorker([](Strategy& strategy) {
    const bool chief = strategy.cluster_resolver().is_chief;
    const Examples usual(0, 8);
    const auto expect = [&](auto make, const Dataset& odd, const char* text) {
      Iterator iterator = make(strategy, chief ? usual.InBatchesOf(4) : odd);
      auto next = iterator.Next();
      while (next.ok() && next->has_value()) next = iterator.Next();
      EXPECT_TRUE(Failed(next.status(), Code::kInvalidArgument, {2}, {text}));
    };
    const Examples fewer(0, 4);
    const Examples shorter(0, 7);
    expect(Iterator::Sharded, fewer.InBatchesOf(4), "the end of the input");
    expect(Iterator::Sharded, shorter.InBatchesOf(4), "batch 1, of 3 rows");
    for (const auto make : {Iterator::Sharded, Iterator::PerPipeline}) {
      expect(make, usual.InBatchesOf(0), "batch size is not positive");
      expect(make, InBatches({usual.labels, usual.features}, 4), "float64[16]");
      expect(
          make, [](int64_t) { return absl::NotFoundError("no such file"); },
          "no such file");
    }
    expect(
        Iterator::Sharded,
        [](int64_t) -> std::optional<Batch> {
          throw std::runtime_error("torn");
        },
        "threw: torn");
  });
}

}  // namespace
}  // namespace muster::test
