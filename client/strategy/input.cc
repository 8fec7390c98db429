#include "muster/input.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "client/ops/arithmetic.h"
#include "client/strategy/replica_threads.h"
#include "collectives/base/status_macros.h"
#include "collectives/tensor/shape.h"

namespace muster {
namespace {

using Fetched = absl::StatusOr<std::optional<Batch>>;

// The number of rows that all its tensors have.
absl::StatusOr<int64_t> CountRows(const Batch& batch) {
  if (batch.empty())
    return absl::InvalidArgumentError("a batch has no tensors");
  for (const TensorView& tensor : batch) {
    if (!tensor.status().ok()) return tensor.status();
    if (tensor.shape().empty() || tensor.shape()[0] != batch[0].shape()[0]) {
      return absl::InvalidArgumentError(absl::StrCat(
          "a batch's tensors must each have a row for each example, and ",
          collectives::ToString(tensor.dtype(), tensor.shape()), " has not"));
    }
  }
  return batch[0].shape()[0];
}

// A batch that is handed out whole may be one example, whose tensors have no
// rows in common.
absl::Status CheckWhole(const Batch& batch) {
  if (batch.empty()) return CountRows(batch).status();
  absl::Status status;
  for (const TensorView& tensor : batch) status.Update(tensor.status());
  return status;
}

Batch RowsOf(const Batch& batch, int64_t begin, int64_t end) {
  Batch rows;
  rows.reserve(batch.size());
  for (const TensorView& tensor : batch) {
    rows.push_back(tensor.Slice(0, begin, end));
  }
  return rows;
}

// For each tensor: its dtype, its number of dimensions, and those.
std::vector<int64_t> OutlineOf(const std::optional<Batch>& batch) {
  std::vector<int64_t> outline;
  for (const TensorView& tensor : batch.value_or(Batch())) {
    outline.push_back(static_cast<int64_t>(tensor.dtype()));
    outline.push_back(std::ssize(tensor.shape()));
    outline.insert(outline.end(), tensor.shape().begin(), tensor.shape().end());
  }
  return outline;
}

absl::StatusOr<Batch> WithoutRows(absl::Span<const int64_t> outline) {
  Batch batch;
  while (outline.size() >= 2) {
    const absl::Span<const int64_t> dimensions = outline.subspan(2, outline[1]);
    Shape shape(dimensions.begin(), dimensions.end());
    if (shape.empty()) shape.emplace_back();
    shape[0] = 0;
    MUSTER_ASSIGN_OR_RETURN(
        Tensor tensor,
        client::Zeros(std::move(shape), static_cast<DType>(outline[0])));
    batch.push_back(std::move(tensor));
    outline.remove_prefix(2 + dimensions.size());
  }
  return batch;
}

}  // namespace

Dataset InBatches(Batch examples, int64_t batch_size) {
  return [examples = std::move(examples),
          batch_size](int64_t index) -> Fetched {
    MUSTER_ASSIGN_OR_RETURN(const int64_t rows, CountRows(examples));
    if (batch_size < 1) {
      return absl::InvalidArgumentError("the batch size is not positive");
    }
    if (rows == 0 || index > (rows - 1) / batch_size) return std::nullopt;
    const int64_t begin = index * batch_size;
    return RowsOf(examples, begin, begin + std::min(batch_size, rows - begin));
  };
}

Iterator Iterator::Sharded(Strategy& strategy, Dataset global_batches) {
  return {strategy, std::move(global_batches), /*sharded=*/true};
}

Iterator Iterator::PerPipeline(Strategy& strategy, Dataset replica_batches) {
  return {strategy, std::move(replica_batches), /*sharded=*/false};
}

absl::StatusOr<std::optional<PerReplica<Batch>>> Iterator::Next(CallSite site) {
  bool ended = exhausted_;
  MUSTER_ASSIGN_OR_RETURN(
      std::vector<Batch> batches,
      sharded_ ? NextShards(ended, site) : NextOfPipeline(ended, site));
  exhausted_ = ended;
  if (batches.empty()) return std::nullopt;
  ++step_;
  return PerReplica<Batch>(threads_->local_size(), [&](int local) {
    return std::move(batches[local]);
  });
}

Fetched Iterator::Fetch(int64_t index, bool& ended) const {
  if (ended) return std::nullopt;
  Fetched batch;
  absl::Status status = client::CatchExceptions(
      [&] { return (batch = dataset_(index)).status(); });
  if (status.ok() && batch->has_value())
    status = sharded_ ? CountRows(**batch).status() : CheckWhole(**batch);
  if (!status.ok()) return status;
  ended = !batch->has_value();
  return batch;
}

absl::StatusOr<std::vector<Batch>> Iterator::NextShards(bool& ended,
                                                        CallSite site) const {
  const Fetched batch = Fetch(step_, ended);
  const int64_t rows = batch.ok() && !ended ? *CountRows(**batch) : 0;
  const std::string name = absl::StrCat("batch ", step_);
  const absl::Status status = threads_->Call([&](ReplicaContext& replica) {
    Group& group = replica.group();
    if (!batch.ok()) return group.Refuse(batch.status(), {.name = name}, site);
    // The roll call compares the number of rows in the name, and the rest of
    // the shapes in tensors that have none.
    if (ended) return group.Barrier({.name = "the end of the input"}, site);
    return group
        .Broadcast(RowsOf(**batch, 0, 0), 0,
                   {.name = absl::StrCat(name, ", of ", rows, " rows")}, site)
        .status();
  });
  if (!status.ok()) return status;
  std::vector<Batch> shards;
  if (ended) return shards;

  const int64_t size = threads_->placement().input.num_replicas;
  const auto start_of = [&](int64_t rank) {
    return rank * (rows / size) + std::min(rank, rows % size);
  };
  for (const int rank : threads_->placement().ranks) {
    shards.push_back(RowsOf(**batch, start_of(rank), start_of(rank + 1)));
  }
  return shards;
}

absl::StatusOr<std::vector<Batch>> Iterator::NextOfPipeline(
    bool& ended, CallSite site) const {
  const int count = threads_->local_size();
  std::vector<Fetched> fetched;
  fetched.reserve(count);
  for (int local = 0; local < count; ++local) {
    fetched.push_back(local > 0 && !fetched.back().ok()
                          ? fetched.back()
                          : Fetch(step_ * count + local, ended));
  }
  const std::string name = absl::StrCat("batch ", step_);
  std::vector<Batch> batches(count);
  const absl::Status status = threads_->Call([&](ReplicaContext& replica) {
    Group& group = replica.group();
    const Fetched& own = fetched[replica.local_rank()];
    if (!own.ok()) return group.Refuse(own.status(), {.name = name}, site);
    std::vector<int64_t> lengths;
    MUSTER_ASSIGN_OR_RETURN(
        const Tensor outlines,
        group.AllGather(OutlineOf(*own), {.name = name, .sizes = &lengths},
                        site));
    // A replica that has run out copies the first that has not.
    std::erase(lengths, 0);
    absl::StatusOr<Batch> batch =
        own->has_value() ? **own
                         : WithoutRows(outlines.values<int64_t>().subspan(
                               0, lengths.empty() ? 0 : lengths.front()));
    if (batch.ok()) batches[replica.local_rank()] = *batch;
    return batch.status();
  });
  if (!status.ok()) return status;
  if (batches.front().empty()) batches.clear();
  return batches;
}

}  // namespace muster
