// A tour of the SDK. Every replica runs this program, and rank 0 narrates:
//
//   muster run --workers 2 --devices 2 -- muster-demo

#include <algorithm>
#include <cstdint>
#include <iostream>
#include <numeric>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "muster/group.h"

namespace {

template <typename... Args>
void Narrate(const muster::Group& group,
             const absl::FormatSpec<Args...>& format, const Args&... args) {
  if (group.rank() != 0) return;
  std::cout << absl::StrFormat(format, args...) << std::endl;
}

absl::Status GatherUnevenShards(muster::Group& group) {
  Narrate(group, "\n1. Gather shards of different lengths.");
  std::vector<int> shard(group.rank() + 1);
  std::iota(shard.begin(), shard.end(), 10 * group.rank());

  std::vector<int64_t> sizes;
  const absl::StatusOr<muster::Tensor> all =
      group.AllGather(shard, {.sizes = &sizes});
  if (!all.ok()) return all.status();
  Narrate(group, "   Lengths by rank: %s", absl::StrJoin(sizes, " "));
  Narrate(group, "   Every rank now has: %s",
          absl::StrJoin(all->values<int>(), " "));
  return absl::OkStatus();
}

absl::Status ReduceLargeTensor(muster::Group& group) {
  constexpr int kMebibytes = 64;
  constexpr int kLength = (kMebibytes << 20) / sizeof(float);
  // Small enough whole numbers have exact sums.
  constexpr int kMask = 1023;
  Narrate(group, "\n2. Sum %d MiB of float32 from each rank.", kMebibytes);
  // Any memory will do, but the daemon can work on this without a copy.
  const absl::StatusOr<muster::Tensor> tensor =
      group.Empty({kLength}, muster::DType::kFloat32);
  if (!tensor.ok()) return tensor.status();
  const absl::Span<float> values = tensor->mutable_values<float>();
  const int rank = group.rank();
  const int size = group.size();
  const int sum_of_ranks = size * (size - 1) / 2;

  constexpr int kRounds = 3;
  absl::Duration best = absl::InfiniteDuration();
  for (int round = 0; round < kRounds; ++round) {
    for (int i = 0; i < kLength; ++i) values[i] = (i & kMask) + rank;
    if (absl::Status status = group.Barrier(); !status.ok()) return status;

    const absl::Time start = absl::Now();
    const absl::StatusOr<muster::Tensor> sum =
        group.AllReduce(*tensor, {.out = *tensor});
    if (!sum.ok()) return sum.status();
    best = std::min(best, absl::Now() - start);

    // Otherwise one rank's checking would take the CPU from another's call.
    if (absl::Status status = group.Barrier(); !status.ok()) return status;
    int wrong = 0;
    for (int i = 0; i < kLength; ++i) {
      wrong += values[i] != (i & kMask) * size + sum_of_ranks;
    }
    if (wrong > 0) return absl::DataLossError("A sum is wrong.");
  }
  Narrate(group,
          "   Every element is right. Best of %d: %.1f ms, or %.2f GB/s.",
          kRounds, absl::ToDoubleMilliseconds(best),
          tensor->num_bytes() / absl::ToDoubleSeconds(best) / 1e9);
  return absl::OkStatus();
}

absl::Status SurviveMismatch(muster::Group& group) {
  if (group.size() == 1) {
    Narrate(group, "\nA mismatch takes two. Try `muster run --workers 2`.");
    return absl::OkStatus();
  }
  const int culprit = group.size() - 1;
  Narrate(group, "\n3. Rank %d passes the wrong shape, on purpose.", culprit);
  const std::vector<float> values(6, group.rank());
  const muster::TensorView matrix(values.data(), group.rank() == culprit
                                                     ? muster::Shape{3, 2}
                                                     : muster::Shape{2, 3});
  absl::Status error = group.AllReduce(matrix, {.name = "gradient"}).status();
  if (error.ok()) return absl::InternalError("The mismatch went unnoticed.");
  if (!absl::IsInvalidArgument(error)) return error;
  Narrate(group, "   Every rank gets this error:\n\n%s", error.message());

  Narrate(group, "\n4. The group carries on.");
  const absl::StatusOr<muster::Tensor> mean =
      group.AllReduce(values, {.op = muster::ReduceOp::kMean});
  if (!mean.ok()) return mean.status();
  Narrate(group, "   The mean of the ranks is %g.", mean->values<float>()[0]);
  return absl::OkStatus();
}

absl::Status Tour() {
  absl::StatusOr<muster::Group> group = muster::Group::Connect();
  if (!group.ok()) return group.status();
  Narrate(*group, "Joined a group of %d as %s.", group->size(),
          group->device());
  for (const auto part :
       {GatherUnevenShards, ReduceLargeTensor, SurviveMismatch}) {
    if (absl::Status status = part(*group); !status.ok()) return status;
  }
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Tour();
  if (!status.ok()) std::cerr << status.message() << std::endl;
  return status.ok() ? 0 : 1;
}
