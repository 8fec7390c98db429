// Replays every case of tests/cases/tensorflow/, and expects TensorFlow's
// results.

#include <vector>

#include "tests/support/replay.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

// `spread` gives each worker's share of a number of replicas.
void ReplayAll(std::vector<int> (*spread)(int),
               const cluster::Tuning& tuning = {}) {
  size_t replayed = 0;
  for (const auto& entry : ReadCases()) {
    const Testbed testbed({.devices = spread(entry.first), .tuning = tuning});
    testbed.OnEachWorker([&](Strategy& strategy) {
      for (const Json& call : entry.second) Replay(strategy, call);
    });
    replayed += entry.second.size();
  }
  EXPECT_EQ(replayed, 171);
}

std::vector<int> Uneven(int replicas) {
  return replicas == 1 ? std::vector{1} : std::vector{1, replicas - 1};
}

TEST(Conformance, OnOneWorker) {
  ReplayAll([](int replicas) { return std::vector{replicas}; });
}

TEST(Conformance, OnAWorkerEach) {
  ReplayAll([](int replicas) { return std::vector(replicas, 1); });
}

TEST(Conformance, SpreadUnevenly) { ReplayAll(Uneven); }

TEST(Conformance, InTheSmallestSegments) {
  ReplayAll(Uneven, {.segment_bytes = 16, .inline_bytes = 0});
}

}  // namespace
}  // namespace muster::test
