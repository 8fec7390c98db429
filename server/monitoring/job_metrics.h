// The series of one job on a worker. Only the event loop's thread may call it.

#pragma once

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <cstddef>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "collectives/group/flight_recorder.h"
#include "server/monitoring/straggler_set.h"
#include "server/worker/job.h"

namespace muster::server {

inline constexpr size_t kMostLabelBytes = 128;

using Counters = prometheus::Family<prometheus::Counter>;
using Gauges = prometheus::Family<prometheus::Gauge>;

Counters& AddCounters(prometheus::Registry& registry, const char* name,
                      const char* help);
Gauges& AddGauges(prometheus::Registry& registry, const char* name,
                  const char* help);
// For a total that something else keeps.
void RaiseTo(prometheus::Counter& counter, double total);

// The metrics that the jobs share.
struct JobFamilies {
  explicit JobFamilies(prometheus::Registry& registry);

  prometheus::Counter& ErrorsOf(absl::StatusCode code) const;

  Counters& calls;
  Counters& errors;  // It has no series for each job.
  Counters& bytes;
  prometheus::Family<prometheus::Histogram>& durations;
  Counters& waits;
  Gauges& epoch;
  Gauges& size;
  Gauges& broken;
  Gauges& oldest;
};

class JobMetrics {
 public:
  // `families` must outlive it. Its series go with it.
  JobMetrics(const JobFamilies& families, std::string job);
  JobMetrics(const JobMetrics&) = delete;
  JobMetrics& operator=(const JobMetrics&) = delete;
  ~JobMetrics();

  void Count(const collectives::FlightRecorder::Entry& entry);
  // Null for a job that has ended.
  void Sample(const Job* job, absl::Time now);

 private:
  using Labels = std::map<std::string, std::string>;
  using Kind = std::pair<collectives::Collective, collectives::EngineKind>;

  struct Series {
    prometheus::Counter* calls = nullptr;
    prometheus::Counter* bytes = nullptr;
    prometheus::Histogram* durations = nullptr;
  };

  Labels WithJob(Labels labels) const;
  Series& SeriesOf(const collectives::FlightRecorder::Entry& entry);
  void SampleWaits(const std::vector<absl::Duration>& waits, absl::Time now);

  const JobFamilies& families_;
  const std::string job_;
  prometheus::Gauge& epoch_;
  prometheus::Gauge& size_;
  prometheus::Gauge& broken_;
  prometheus::Gauge& oldest_;
  absl::flat_hash_map<std::string, absl::flat_hash_map<Kind, Series>> groups_;
  StragglerSet stragglers_;
  std::map<int, prometheus::Counter*> wait_for_;  // By rank.
};

}  // namespace muster::server
