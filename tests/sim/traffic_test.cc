#include "tests/sim/traffic.h"

#include <gtest/gtest.h>

#include "cluster/spec/spec.h"

namespace muster::sim {
namespace {

TEST(Sim, TrafficScalesAsPlanned) {
  for (const int workers : {2, 4, 16, 64}) {
    SCOPED_TRACE(workers);
    const auto measure = [&](Workload workload) {
      const absl::StatusOr<Traffic> traffic = MeasureTraffic(workload, workers);
      EXPECT_EQ(traffic.status(), absl::OkStatus());
      return traffic.value_or(Traffic());
    };
    const double peers = workers - 1;

    // One hop, with a row to each peer and the tensor inside; or else one frame
    // up and one down each edge of a tree.
    const bool is_tree = workers > cluster::Tuning().fan_out;
    const double rows = is_tree ? 2 * peers / workers : peers;
    const Traffic small = measure(Workload::kSmallReduce);
    EXPECT_EQ(small.frames, rows);
    EXPECT_LE(small.most_frames, 1 + cluster::Tuning().fan_out);
    EXPECT_EQ(small.most_runs, is_tree ? 1 : 0);
    EXPECT_GE(small.tensor_bytes, peers * kSmallBytes);
    EXPECT_LE(small.tensor_bytes, (peers + (is_tree ? 2 : 0)) * kSmallBytes);

    // Under twice the tensor, however many workers there are.
    for (const Workload load :
         {Workload::kDirectReduce, Workload::kRingReduce}) {
      const Traffic large = measure(load);
      EXPECT_DOUBLE_EQ(large.frames, rows + 2 * peers);
      EXPECT_EQ(large.tensor_bytes, 2 * kLargeBytes * peers / workers);
    }

    // Each byte reaches each peer once. A short part may also have ridden in a
    // row before its worker knew that rank 0's would not.
    const double whole = kLargeBytes + peers * kShortBytes;
    const double ridden = peers * peers * kShortBytes / workers;
    const Traffic ragged = measure(Workload::kTrueGather);
    EXPECT_GE(ragged.tensor_bytes, whole * peers / workers);
    EXPECT_LE(ragged.tensor_bytes, whole * peers / workers + ridden);
    EXPECT_LE(ragged.frames, 3 * peers);

    const Traffic padded = measure(Workload::kPaddedGather);
    EXPECT_GE(padded.tensor_bytes, peers * kLargeBytes);
    EXPECT_LE(padded.tensor_bytes, peers * kLargeBytes + ridden);
  }
}

}  // namespace
}  // namespace muster::sim
