// Prints, in Markdown, the frames and tensor bytes that a worker sends per
// call.

#include <cstdio>
#include <cstdlib>

#include "tests/sim/traffic.h"

int main() {
  using muster::sim::Workload;
  std::puts(
      "| Workers | 8 B reduce | 256 KiB reduce, direct | 256 KiB reduce, ring "
      "| Ragged gather, true lengths | Ragged gather, padded |\n"
      "|--:|--:|--:|--:|--:|--:|");
  for (int workers = 2; workers <= 256; workers *= 2) {
    std::printf("| %d |", workers);
    for (const Workload workload :
         {Workload::kSmallReduce, Workload::kDirectReduce,
          Workload::kRingReduce, Workload::kTrueGather,
          Workload::kPaddedGather}) {
      const auto traffic = MeasureTraffic(workload, workers);
      if (!traffic.ok()) {
        std::fprintf(stderr, "%s\n", traffic.status().ToString().c_str());
        return EXIT_FAILURE;
      }
      const bool small = workload == Workload::kSmallReduce;
      std::printf(" %.0f, %.0f %s |", traffic->frames,
                  traffic->tensor_bytes / (small ? 1 : 1024),
                  small ? "B" : "KiB");
    }
    std::puts("");
  }
  return EXIT_SUCCESS;
}
