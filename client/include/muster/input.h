// Feeds batches to a strategy's replicas, so that all take the same number of
// steps however the input ends.
//
//   auto batches = muster::Iterator::Sharded(
//       strategy, muster::InBatches({features, labels}, 64));
//   while (auto batch = batches.Next().value()) {
//     strategy.Run([&](muster::ReplicaContext& replica) {
//       const muster::Batch& mine = (*batch)[replica];
//     });
//   }
//
// An Iterator is thread-compatible.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/strategy.h"  // IWYU pragma: export
#include "muster/tensor.h"

namespace muster {

// Tensors with a row for each example, such as features and labels.
using Batch = std::vector<TensorView>;

// Gives batch number `index`, or nothing after the last. An iterator asks for
// 0, 1, 2 and so on, and for 0 again once it is restarted. Memory that a batch
// does not own must last for as long as the batch is in use.
using Dataset =
    std::function<absl::StatusOr<std::optional<Batch>>(int64_t index)>;

// Views of `batch_size` rows of `examples` at a time, and then of the rest.
Dataset InBatches(Batch examples, int64_t batch_size);

class Iterator {
 public:
  // Every process has the same global batches. Each replica gets its rows of
  // each: as even as can be, longer parts first, and perhaps none.
  static Iterator Sharded(Strategy& strategy, Dataset global_batches);

  // Each process has batches of its own, as Strategy::input_context tells it,
  // and its replicas take one each. Those that have run out get batches
  // without rows until all have. A batch may be a single example, and in place
  // of its scalars they get empty vectors.
  static Iterator PerPipeline(Strategy& strategy, Dataset replica_batches);

  // The next step's batches, or nothing at the end. Every process must call it,
  // in cross-replica context. An error of one process's dataset reaches all,
  // and so does a difference in the global batches' shapes or number. After an
  // error, it asks for the same batches again.
  absl::StatusOr<std::optional<PerReplica<Batch>>> Next(
      CallSite site = CallSite::Here());

  // Starts again from the first batch.
  void Restart() { step_ = 0, exhausted_ = false; }

 private:
  Iterator(Strategy& strategy, Dataset dataset, bool sharded)
      : threads_(strategy.threads_),
        dataset_(std::move(dataset)),
        sharded_(sharded) {}

  absl::StatusOr<std::optional<Batch>> Fetch(int64_t index, bool& ended) const;
  // Each gives the local replicas' batches, and none at the end.
  absl::StatusOr<std::vector<Batch>> NextShards(bool& ended,
                                                CallSite site) const;
  absl::StatusOr<std::vector<Batch>> NextOfPipeline(bool& ended,
                                                    CallSite site) const;

  std::shared_ptr<client::ReplicaThreads> threads_;
  Dataset dataset_;
  bool sharded_;
  int64_t step_ = 0;
  bool exhausted_ = false;  // Whether this process's dataset has ended.
};

}  // namespace muster
