#include "client/cli/bench/bench_report.h"

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace muster::cli {
namespace {

constexpr char kColumns[] = "%10s %6s %10s %10s %10s %11s %11s\n";

std::string FormatBytes(int64_t bytes) {
  constexpr const char* kUnits[] = {"B", "KiB", "MiB", "GiB"};
  size_t unit = 0;
  for (; bytes % 1024 == 0 && unit + 1 < std::size(kUnits); ++unit) {
    bytes /= 1024;
  }
  return absl::StrCat(bytes, " ", kUnits[unit]);
}

std::string FormatTime(double seconds) {
  if (seconds < 1e-3) return absl::StrFormat("%.1f us", seconds * 1e6);
  if (seconds < 1) return absl::StrFormat("%.2f ms", seconds * 1e3);
  return absl::StrFormat("%.2f s", seconds);
}

std::string FormatBandwidth(double bytes_per_second) {
  return absl::StrFormat("%.3f", bytes_per_second / 1e9);
}

}  // namespace

BenchRow Summarize(bool gather, int ranks, int64_t bytes,
                   std::vector<double> seconds) {
  std::sort(seconds.begin(), seconds.end());
  const size_t count = seconds.size();
  const double median = (seconds[(count - 1) / 2] + seconds[count / 2]) / 2;
  const double bandwidth =
      static_cast<double>(gather ? bytes * ranks : bytes) / median;
  return {.bytes = bytes,
          .iterations = std::ssize(seconds),
          .median_seconds = median,
          .min_seconds = seconds.front(),
          .p90_seconds = seconds[(count * 9 + 9) / 10 - 1],
          .algorithm_bandwidth = bandwidth,
          .bus_bandwidth = bandwidth * (gather ? 1 : 2) * (ranks - 1) / ranks};
}

std::string FormatBenchHeading(const BenchFlags& flags, int ranks,
                               bool on_gpu) {
  return absl::StrCat(
      flags.collective, " of ", flags.dtype,
      flags.collective == "all-reduce" ? absl::StrCat(" (", flags.op, ")") : "",
      " on ", ranks, ranks == 1 ? " rank, " : " ranks, ", flags.memory,
      on_gpu ? " GPU" : "", " memory, hint ", flags.hint, "\n",
      absl::StrFormat(kColumns, "size", "calls", "median", "min", "p90",
                      "algbw GB/s", "busbw GB/s"));
}

std::string FormatBenchRow(const BenchRow& row) {
  return absl::StrFormat(
      kColumns, FormatBytes(row.bytes), absl::StrCat(row.iterations),
      FormatTime(row.median_seconds), FormatTime(row.min_seconds),
      FormatTime(row.p90_seconds), FormatBandwidth(row.algorithm_bandwidth),
      FormatBandwidth(row.bus_bandwidth));
}

std::string FormatBenchJson(const BenchFlags& flags, int ranks, bool on_gpu,
                            const std::vector<BenchRow>& rows) {
  using Json = nlohmann::ordered_json;
  Json report = {
      {"collective", flags.collective},
      {"ranks", ranks},
      {"dtype", flags.dtype},
      {"op", flags.collective == "all-reduce" ? Json(flags.op) : Json()},
      {"hint", flags.hint},
      {"memory", flags.memory},
      {"device", on_gpu ? "gpu" : "cpu"}};
  for (const BenchRow& row : rows) {
    report["results"].push_back(
        {{"bytes", row.bytes},
         {"iterations", row.iterations},
         {"median_seconds", row.median_seconds},
         {"min_seconds", row.min_seconds},
         {"p90_seconds", row.p90_seconds},
         {"algorithm_bytes_per_second", row.algorithm_bandwidth},
         {"bus_bytes_per_second", row.bus_bandwidth}});
  }
  return report.dump() + "\n";
}

}  // namespace muster::cli
