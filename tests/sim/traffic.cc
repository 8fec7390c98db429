#include "tests/sim/traffic.h"

#include <algorithm>
#include <numeric>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "tests/sim/scenario.h"
#include "tests/sim/simulation.h"

namespace muster::sim {
namespace {

namespace c = collectives;

Operation OperationOf(Workload workload, int workers) {
  constexpr int64_t kElementBytes = sizeof(uint32_t);
  const bool gathers = workload >= Workload::kTrueGather;
  const int64_t first =
      workload == Workload::kSmallReduce ? kSmallBytes : kLargeBytes;
  Operation operation;
  operation.collective =
      gathers ? c::Collective::kAllGather : c::Collective::kAllReduce;
  operation.hint =
      workload == Workload::kRingReduce ? Hint::kRing : Hint::kAuto;
  operation.padded = workload == Workload::kPaddedGather;
  operation.lengths.assign(workers,
                           (gathers ? kShortBytes : first) / kElementBytes);
  operation.lengths[0] = first / kElementBytes;
  return operation;
}

}  // namespace

absl::StatusOr<Traffic> MeasureTraffic(Workload workload, int workers) {
  std::vector<int64_t> frames_of(workers);
  size_t most_runs = 0;
  int64_t bytes = 0;
  Scenario scenario;
  scenario.devices.assign(workers, 1);
  scenario.script = {.operations = {OperationOf(workload, workers)}};
  scenario.tap.frame = [&](int from, const cluster::View* /*view*/,
                           const c::Frame& frame) {
    int64_t& frames = frames_of[from];
    const auto* row = std::get_if<c::Row>(&frame.body);
    // The second call is the commit that ends the job.
    if (row != nullptr && row->instance.number == 1) {
      ++frames;
      if (row->inputs) bytes += row->inputs->size();
    } else if (const auto* relay = std::get_if<c::Relay>(&frame.body)) {
      const c::JoinedRows& rows = relay->calls.front();
      if (rows.instance.number != 1) return true;
      ++frames;
      if (rows.inputs) bytes += rows.inputs->size();
      most_runs = std::max(most_runs, rows.runs.size());
    } else if (const auto* segment = std::get_if<c::Segment>(&frame.body)) {
      ++frames;
      bytes += segment->bytes.size();
    } else if (std::holds_alternative<c::Credit>(frame.body)) {
      ++frames;
    }
    return true;
  };
  const Findings findings = Simulate(scenario);
  if (!findings.violation.empty()) {
    return absl::InternalError(findings.violation);
  }
  return Traffic{
      std::accumulate(frames_of.begin(), frames_of.end(), 0.0) / workers,
      static_cast<double>(bytes) / workers, std::ranges::max(frames_of),
      most_runs};
}

}  // namespace muster::sim
