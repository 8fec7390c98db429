#include "server/monitoring/metrics.h"

#include <prometheus/exposer.h>

#include <deque>
#include <exception>
#include <map>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "cluster/spec/release.h"
#include "collectives/base/text.h"
#include "server/loop/log.h"
#include "server/monitoring/job_metrics.h"

namespace muster::server {
namespace {

// Their series stay, so that a scrape sees their last calls.
constexpr size_t kMostEndedJobs = 32;

class ServedMetrics final : public Metrics, private Node::Observer {
 public:
  ServedMetrics(std::unique_ptr<prometheus::Exposer> exposer, Node& node,
                const Traffic& traffic)
      : node_(node), traffic_(traffic), exposer_(std::move(exposer)) {
    const Identity& self = node.self();
    AddGauges(*registry_, "muster_worker_info", "Which worker this is.")
        .Add({{"cluster",
               collectives::Printable(self.spec.name, kMostLabelBytes)},
              {"task", self.task().ToString()},
              {"version", std::string(cluster::Release())}})
        .Set(1);
    node.AddObserver(*this);
    exposer_->RegisterCollectable(registry_);
  }

  ~ServedMetrics() override {
    node_.RemoveObserver(*this);
    // The server takes 2 s to notice that it should stop, which the daemon's
    // exit need not wait for. It holds the registry only weakly.
    std::thread([exposer = std::move(exposer_)] {}).detach();
  }

  void Tick(absl::Time now) override {
    RaiseTo(sent_, static_cast<double>(traffic_.tensor_bytes));
    int unlinked = 0;
    for (int peer = 0; peer < std::ssize(node_.self().spec.workers); ++peer)
      unlinked += peer != node_.self().index && !node_.peers().connected(peer);
    unlinked_.Set(unlinked);
    resolver_.Set(node_.resolver().connected() ? 1 : 0);
    named_jobs_.Set(static_cast<double>(node_.jobs().size() - 1));
    for (const auto& [id, job] : node_.jobs())
      jobs_.at(job.name()).Sample(&job, now);
  }

 private:
  // A run's series start from zero, as a restarted process's do.
  void OnJobBegins(Job& job) override {
    std::erase(ended_, job.name());
    jobs_.erase(job.name());
    JobMetrics& metrics =
        jobs_.try_emplace(job.name(), families_, job.name()).first->second;
    job.recorder().SetObserver(std::bind_front(&JobMetrics::Count, &metrics));
  }

  void OnJobEnds(Job& job) override {
    job.recorder().SetObserver(nullptr);
    jobs_.at(job.name()).Sample(nullptr, {});
    ended_.push_back(job.name());
    if (ended_.size() <= kMostEndedJobs) return;
    jobs_.erase(ended_.front());
    ended_.pop_front();
  }

  Node& node_;
  const Traffic& traffic_;
  const std::shared_ptr<prometheus::Registry> registry_ =
      std::make_shared<prometheus::Registry>();
  const JobFamilies families_{*registry_};
  prometheus::Gauge& unlinked_ =
      AddGauges(*registry_, "muster_unlinked_workers",
                "Workers to which this one has no link.")
          .Add({});
  prometheus::Gauge& resolver_ =
      AddGauges(*registry_, "muster_resolver_connected",
                "1 if this worker has a link to the resolver, or 0.")
          .Add({});
  prometheus::Gauge& named_jobs_ =
      AddGauges(*registry_, "muster_jobs",
                "Jobs with a name that have replicas on this worker.")
          .Add({});
  prometheus::Counter& sent_ =
      AddCounters(*registry_, "muster_sent_tensor_bytes_total",
                  "Tensor data sent to other workers over gRPC.")
          .Add({});
  std::map<std::string, JobMetrics> jobs_;
  std::deque<std::string> ended_;  // Oldest first.
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Metrics>> Metrics::Serve(
    const cluster::Address& address, Node& node, const Traffic& traffic) {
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
  return std::make_unique<ServedMetrics>(std::move(exposer), node, traffic);
}

}  // namespace muster::server
