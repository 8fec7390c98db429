// The results of `muster bench`, as a table or JSON. Pure functions.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "client/cli/base/commands.h"

namespace muster::cli {

struct BenchRow {
  // Of each replica's input.
  int64_t bytes = 0;
  int64_t iterations = 0;
  double median_seconds = 0;
  double min_seconds = 0;
  double p90_seconds = 0;
  // Bytes of the result per second.
  double algorithm_bandwidth = 0;
  // What each link must carry for that, which compares across group sizes.
  double bus_bandwidth = 0;
};

// `seconds` has the slowest rank's time for each of at least one call.
BenchRow Summarize(bool gather, int ranks, int64_t bytes,
                   std::vector<double> seconds);

std::string FormatBenchHeading(const BenchFlags& flags, int ranks, bool on_gpu);
std::string FormatBenchRow(const BenchRow& row);
std::string FormatBenchJson(const BenchFlags& flags, int ranks, bool on_gpu,
                            const std::vector<BenchRow>& rows);

}  // namespace muster::cli
