#include "server/monitoring/job_metrics.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "collectives/base/text.h"

namespace muster::server {
namespace {

// Users name subgroups, and a series lasts as long as its job.
constexpr size_t kMostGroupLabels = 32;
constexpr char kOtherGroups[] = "(other)";

}  // namespace

Counters& AddCounters(prometheus::Registry& registry, const char* name,
                      const char* help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
}

Gauges& AddGauges(prometheus::Registry& registry, const char* name,
                  const char* help) {
  return prometheus::BuildGauge().Name(name).Help(help).Register(registry);
}

void RaiseTo(prometheus::Counter& counter, double total) {
  counter.Increment(std::max(0.0, total - counter.Value()));
}

JobFamilies::JobFamilies(prometheus::Registry& registry)
    : calls(AddCounters(registry, "muster_calls_total",
                        "Calls of this worker's replicas that have ended.")),
      errors(AddCounters(registry, "muster_call_errors_total",
                         "Those of the calls that failed.")),
      bytes(AddCounters(registry, "muster_call_input_bytes_total",
                        "Input of the calls that succeeded.")),
      durations(prometheus::BuildHistogram()
                    .Name("muster_call_duration_seconds")
                    .Help("Time in the daemon of the calls that succeeded.")
                    .Register(registry)),
      waits(AddCounters(registry, "muster_roll_call_wait_seconds_total",
                        "Time that this worker's calls waited for a rank.")),
      epoch(AddGauges(registry, "muster_epoch",
                      "This worker's epoch, or 0 if it is in none.")),
      size(AddGauges(registry, "muster_world_size", "Replicas in that epoch.")),
      broken(AddGauges(registry, "muster_broken_groups",
                       "Groups whose calls fail until a reform.")),
      oldest(AddGauges(registry, "muster_oldest_call_age_seconds",
                       "Age of the oldest call that has not ended, or 0.")) {
  // An alert misses the first error of a series that did not begin at zero.
  using enum absl::StatusCode;
  for (const absl::StatusCode code :
       {kCancelled, kInvalidArgument, kDeadlineExceeded, kResourceExhausted,
        kUnimplemented, kUnavailable}) {
    ErrorsOf(code);
  }
}

prometheus::Counter& JobFamilies::ErrorsOf(absl::StatusCode code) const {
  return errors.Add({{"code", absl::StatusCodeToString(code)}});
}

JobMetrics::JobMetrics(const JobFamilies& families, std::string job)
    : families_(families),
      job_(std::move(job)),
      epoch_(families.epoch.Add(WithJob({}))),
      size_(families.size.Add(WithJob({}))),
      broken_(families.broken.Add(WithJob({}))),
      oldest_(families.oldest.Add(WithJob({}))) {
  groups_["world"];
}

JobMetrics::~JobMetrics() {
  families_.epoch.Remove(&epoch_);
  families_.size.Remove(&size_);
  families_.broken.Remove(&broken_);
  families_.oldest.Remove(&oldest_);
  for (const auto& [rank, counter] : wait_for_) families_.waits.Remove(counter);
  for (const auto& [group, kinds] : groups_) {
    for (const auto& [kind, series] : kinds) {
      families_.calls.Remove(series.calls);
      families_.bytes.Remove(series.bytes);
      families_.durations.Remove(series.durations);
    }
  }
}

// Prometheus keeps the label "job" for itself.
JobMetrics::Labels JobMetrics::WithJob(Labels labels) const {
  if (!job_.empty()) labels["job_name"] = job_;
  return labels;
}

void JobMetrics::Count(const collectives::FlightRecorder::Entry& entry) {
  const Series& series = SeriesOf(entry);
  series.calls->Increment();
  if (entry.code != absl::StatusCode::kOk)
    return families_.ErrorsOf(entry.code).Increment();
  series.bytes->Increment(static_cast<double>(entry.bytes));
  series.durations->Observe(absl::ToDoubleSeconds(entry.ended - entry.started));
}

JobMetrics::Series& JobMetrics::SeriesOf(
    const collectives::FlightRecorder::Entry& entry) {
  auto group = groups_.find(entry.group);
  if (group == groups_.end()) {
    const bool room = groups_.size() < kMostGroupLabels;
    group = groups_.try_emplace(room ? entry.group : kOtherGroups).first;
  }
  const collectives::Collective collective = entry.summary.collective();
  Series& series = group->second[{collective, entry.engine}];
  if (series.calls == nullptr) {
    const Labels labels = WithJob(
        {{"group", collectives::Printable(group->first, kMostLabelBytes)},
         {"collective", std::string(TraitsOf(collective).name)},
         {"engine", std::string(NameOf(entry.engine))}});
    series = {&families_.calls.Add(labels), &families_.bytes.Add(labels),
              &families_.durations.Add(
                  labels, prometheus::Histogram::BucketBoundaries{
                              3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1,
                              0.3, 1, 3, 10, 30, 100})};
  }
  return series;
}

void JobMetrics::Sample(const Job* job, absl::Time now) {
  const collectives::GroupTable* groups =
      job != nullptr ? job->groups() : nullptr;
  int broken = 0;
  absl::Duration oldest;
  if (groups != nullptr) {
    for (const collectives::GroupState* group : groups->All()) {
      broken += !group->error().ok();
      for (const collectives::Call& call : group->calls())
        oldest = std::max(oldest, call.Waited(now));
    }
  }
  broken_.Set(broken);
  oldest_.Set(absl::ToDoubleSeconds(oldest));
  epoch_.Set(groups ? static_cast<double>(groups->world().view().epoch) : 0);
  size_.Set(groups ? groups->world().view().size() : 0);
  if (job != nullptr) SampleWaits(job->recorder().waits(), now);
}

void JobMetrics::SampleWaits(const std::vector<absl::Duration>& waits,
                             absl::Time now) {
  stragglers_.Update(waits, now);
  const std::vector<int>& ranks = stragglers_.ranks();
  std::erase_if(wait_for_, [&](const auto& series) {
    if (std::ranges::count(ranks, series.first) > 0) return false;
    families_.waits.Remove(series.second);
    return true;
  });
  for (const int rank : ranks) {
    prometheus::Counter*& counter = wait_for_[rank];
    if (counter == nullptr)
      counter = &families_.waits.Add(WithJob({{"rank", absl::StrCat(rank)}}));
    RaiseTo(*counter, absl::ToDoubleSeconds(waits[rank]));
  }
}

}  // namespace muster::server
