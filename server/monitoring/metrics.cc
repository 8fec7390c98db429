#include "server/monitoring/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <algorithm>
#include <exception>
#include <map>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "collectives/base/text.h"
#include "collectives/group/flight_recorder.h"
#include "server/loop/log.h"
#include "server/monitoring/straggler_set.h"

namespace muster::server {
namespace {

using collectives::FlightRecorder;
using prometheus::Counter;
using prometheus::Family;
using prometheus::Gauge;
using prometheus::Histogram;
using prometheus::Registry;

// Users name subgroups, and a series lasts as long as the daemon.
constexpr size_t kMostGroupLabels = 32;
constexpr size_t kMostLabelBytes = 128;
constexpr char kOtherGroups[] = "(other)";

Family<Counter>& Counters(Registry& registry, const char* name,
                          const char* help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
}

Family<Gauge>& Gauges(Registry& registry, const char* name, const char* help) {
  return prometheus::BuildGauge().Name(name).Help(help).Register(registry);
}

// For a total that something else keeps.
void RaiseTo(Counter& counter, double total) {
  counter.Increment(std::max(0.0, total - counter.Value()));
}

// What is counted as each call ends.
class CallMetrics {
 public:
  explicit CallMetrics(Registry& registry)
      : calls_(Counters(registry, "muster_calls_total",
                        "Calls of this worker's replicas that have ended.")),
        errors_(Counters(registry, "muster_call_errors_total",
                         "Those of the calls that failed.")),
        bytes_(Counters(registry, "muster_call_input_bytes_total",
                        "Input of the calls that succeeded.")),
        durations_(prometheus::BuildHistogram()
                       .Name("muster_call_duration_seconds")
                       .Help("Time in the daemon of the calls that succeeded.")
                       .Register(registry)) {
    // An alert misses the first error of a series that did not begin at zero.
    using enum absl::StatusCode;
    for (const absl::StatusCode code :
         {kCancelled, kInvalidArgument, kDeadlineExceeded, kResourceExhausted,
          kUnimplemented, kUnavailable}) {
      ErrorsOf(code);
    }
    groups_["world"];
  }

  void Count(const FlightRecorder::Entry& entry) {
    Series& series = SeriesOf(entry);
    series.calls->Increment();
    if (entry.code != absl::StatusCode::kOk) {
      return ErrorsOf(entry.code).Increment();
    }
    series.bytes->Increment(static_cast<double>(entry.bytes));
    series.durations->Observe(
        absl::ToDoubleSeconds(entry.ended - entry.started));
  }

 private:
  struct Series {
    Counter* calls = nullptr;
    Counter* bytes = nullptr;
    Histogram* durations = nullptr;
  };
  using Kind = std::pair<collectives::Collective, collectives::EngineKind>;

  Counter& ErrorsOf(absl::StatusCode code) {
    return errors_.Add({{"code", absl::StatusCodeToString(code)}});
  }

  Series& SeriesOf(const FlightRecorder::Entry& entry) {
    auto group = groups_.find(entry.group);
    if (group == groups_.end()) {
      const bool room = groups_.size() < kMostGroupLabels;
      group = groups_.try_emplace(room ? entry.group : kOtherGroups).first;
    }
    const collectives::Collective collective = entry.summary.collective();
    Series& series = group->second[{collective, entry.engine}];
    if (series.calls == nullptr) {
      const std::map<std::string, std::string> labels = {
          {"group", collectives::Printable(group->first, kMostLabelBytes)},
          {"collective", std::string(TraitsOf(collective).name)},
          {"engine", std::string(NameOf(entry.engine))}};
      series = {
          &calls_.Add(labels), &bytes_.Add(labels),
          &durations_.Add(labels, Histogram::BucketBoundaries{
                                      3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03,
                                      0.1, 0.3, 1, 3, 10, 30, 100})};
    }
    return series;
  }

  Family<Counter>& calls_;
  Family<Counter>& errors_;
  Family<Counter>& bytes_;
  Family<Histogram>& durations_;
  absl::flat_hash_map<std::string, absl::flat_hash_map<Kind, Series>> groups_;
};

// What is read off the worker at each tick.
class StateMetrics {
 public:
  explicit StateMetrics(Registry& registry)
      : epoch_(Gauges(registry, "muster_epoch",
                      "This worker's epoch, or 0 if it is in none.")
                   .Add({})),
        size_(Gauges(registry, "muster_world_size", "Replicas in that epoch.")
                  .Add({})),
        broken_(Gauges(registry, "muster_broken_groups",
                       "Groups whose calls fail until a reform.")
                    .Add({})),
        unlinked_(Gauges(registry, "muster_unlinked_workers",
                         "Workers to which this one has no link.")
                      .Add({})),
        resolver_(Gauges(registry, "muster_resolver_connected",
                         "1 if this worker has a link to the resolver, or 0.")
                      .Add({})),
        oldest_(Gauges(registry, "muster_oldest_call_age_seconds",
                       "Age of the oldest call that has not ended, or 0.")
                    .Add({})),
        sent_(Counters(registry, "muster_sent_tensor_bytes_total",
                       "Tensor data sent to other workers over gRPC.")
                  .Add({})),
        waits_(Counters(registry, "muster_roll_call_wait_seconds_total",
                        "Time that this worker's calls waited for a rank.")) {}

  void Sample(const Worker& worker, const Traffic& traffic, absl::Time now) {
    RaiseTo(sent_, static_cast<double>(traffic.tensor_bytes));
    int unlinked = 0;
    for (int peer = 0; peer < std::ssize(worker.self().spec.workers); ++peer) {
      unlinked +=
          peer != worker.self().index && !worker.peers().connected(peer);
    }
    unlinked_.Set(unlinked);
    resolver_.Set(worker.membership().resolver_connected() ? 1 : 0);
    SampleGroups(worker.groups(), now);
    SampleWaits(worker.recorder().waits(), now);
  }

 private:
  void SampleGroups(const collectives::GroupTable* groups, absl::Time now) {
    int broken = 0;
    absl::Duration oldest;
    if (groups != nullptr) {
      for (const collectives::GroupState* group : groups->All()) {
        broken += !group->error().ok();
        for (const collectives::Call& call : group->calls()) {
          oldest = std::max(oldest, call.Waited(now));
        }
      }
    }
    broken_.Set(broken);
    oldest_.Set(absl::ToDoubleSeconds(oldest));
    epoch_.Set(groups ? static_cast<double>(groups->world().view().epoch) : 0);
    size_.Set(groups ? groups->world().view().size() : 0);
  }

  void SampleWaits(const std::vector<absl::Duration>& waits, absl::Time now) {
    stragglers_.Update(waits, now);
    const std::vector<int>& ranks = stragglers_.ranks();
    std::erase_if(wait_for_, [&](const auto& series) {
      if (std::count(ranks.begin(), ranks.end(), series.first) > 0)
        return false;
      waits_.Remove(series.second);
      return true;
    });
    for (const int rank : ranks) {
      Counter*& counter = wait_for_[rank];
      if (counter == nullptr) {
        counter = &waits_.Add({{"rank", absl::StrCat(rank)}});
      }
      RaiseTo(*counter, absl::ToDoubleSeconds(waits[rank]));
    }
  }

  Gauge& epoch_;
  Gauge& size_;
  Gauge& broken_;
  Gauge& unlinked_;
  Gauge& resolver_;
  Gauge& oldest_;
  Counter& sent_;
  Family<Counter>& waits_;
  StragglerSet stragglers_;
  std::map<int, Counter*> wait_for_;  // By rank.
};

class ServedMetrics final : public Metrics {
 public:
  ServedMetrics(std::unique_ptr<prometheus::Exposer> exposer, Worker& worker,
                const Traffic& traffic)
      : worker_(worker), traffic_(traffic), exposer_(std::move(exposer)) {
    const Identity& self = worker.self();
    Gauges(*registry_, "muster_worker_info", "Which worker this is.")
        .Add({{"cluster",
               collectives::Printable(self.spec.name, kMostLabelBytes)},
              {"task", self.task().ToString()},
              {"version", MUSTER_VERSION}})
        .Set(1);
    worker.recorder().SetObserver(
        [this](const FlightRecorder::Entry& entry) { calls_.Count(entry); });
    exposer_->RegisterCollectable(registry_);
  }

  ~ServedMetrics() override {
    worker_.recorder().SetObserver(nullptr);
    // The server takes 2 s to notice that it should stop, which the daemon's
    // exit need not wait for. It holds the registry only weakly.
    std::thread([exposer = std::move(exposer_)] {}).detach();
  }

  void Tick(absl::Time now) override { state_.Sample(worker_, traffic_, now); }

 private:
  Worker& worker_;
  const Traffic& traffic_;
  const std::shared_ptr<Registry> registry_ = std::make_shared<Registry>();
  CallMetrics calls_{*registry_};
  StateMetrics state_{*registry_};
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Metrics>> Metrics::Serve(
    const cluster::Address& address, Worker& worker, const Traffic& traffic) {
  std::unique_ptr<prometheus::Exposer> exposer;
  try {
    // A client that connects and says nothing holds a thread until the timeout.
    exposer = std::make_unique<prometheus::Exposer>(std::vector<std::string>{
        "listening_ports", address.ToString(), "num_threads", "4",
        "request_timeout_ms", "2000"});
  } catch (const std::exception&) {
    // What it says is the same for every cause.
    return absl::UnavailableError(absl::StrCat(
        "Cannot serve metrics on ", address.ToString(),
        ": the port is in use or privileged, or the address is not this "
        "host's.",
        absl::StrContains(address.host, ':')
            ? " Or the HTTP library, like Debian 12's, has no IPv6."
            : ""));
  }
  LogInfo(absl::StrCat("Serving metrics at http://", address.ToString(),
                       "/metrics."));
  return std::make_unique<ServedMetrics>(std::move(exposer), worker, traffic);
}

}  // namespace muster::server
