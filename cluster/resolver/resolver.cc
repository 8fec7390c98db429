#include "cluster/resolver/resolver.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace muster::cluster {
namespace {

// The jobs of the replicas that are in `some` and not just so in `others`.
void AddChanged(const std::vector<Report::Replica>& some,
                const std::vector<Report::Replica>& others,
                std::set<std::string>& names) {
  for (const Report::Replica& replica : some) {
    const auto other = std::ranges::lower_bound(
        others, replica.member.device, {},
        [](const Report::Replica& each) { return each.member.device; });
    if (other == others.end() || *other != replica) names.insert(replica.job);
  }
}

}  // namespace

Resolver::Resolver(ClusterSpec spec, uint64_t incarnation, Outbox& outbox)
    : census_(std::move(spec)),
      incarnation_(incarnation),
      outbox_(outbox),
      last_run_(incarnation),
      next_status_(census_.workers.size(), absl::InfinitePast()) {
  FindOrAdd("");
}

void Resolver::UseStore(Store& store, const StoreRequest::Views& stored) {
  store_ = &store;
  for (const auto& [name, view] : stored) {
    last_run_ = std::max(last_run_, view->run);
    FindOrAdd(name).Recall(view);
  }
}

bool Resolver::StoreFirst(const std::shared_ptr<const View>& view) {
  if (store_ != nullptr) store_->Put(view->job, view);
  return store_ != nullptr;
}

void Resolver::OnStored(const std::shared_ptr<const View>& view,
                        absl::Time now) {
  const auto job = jobs_.find(view->job);
  if (job == jobs_.end()) return;
  job->second.OnStored(view);
  Decide({view->job}, now);
}

void Resolver::SetStoreFault(const std::string& fault) {
  if (std::exchange(census_.store_fault, fault) != fault)
    std::ranges::fill(next_status_, absl::InfinitePast());
}

void Resolver::OnReport(int worker, Report report, absl::Time now) {
  Census::Worker& entry = census_.workers[worker];
  entry.heard = census_.clock.awake();
  if (entry.connected && entry.replicas == report.replicas) return;
  const bool is_new = !entry.connected;
  if (is_new) Welcome(worker, report);
  Names changed = is_new ? AllNames() : Names();
  AddChanged(entry.replicas, report.replicas, changed);
  AddChanged(report.replicas, entry.replicas, changed);
  if (entry.devices != report.devices)
    std::ranges::fill(next_status_, absl::InfinitePast());
  entry.connected = true;
  entry.devices = report.devices;
  entry.device_count = report.devices.size();
  entry.replicas = std::move(report.replicas);

  for (const Report::Replica& replica : entry.replicas) {
    if (jobs_.contains(replica.job) || jobs() < kMaxJobs) {
      FindOrAdd(replica.job);
    } else if (replica.waiting) {
      Announce(worker,
               Rejection{replica.member,
                         absl::ResourceExhaustedError(absl::StrCat(
                             "There is no room for ", DescribeJob(replica.job),
                             ": the cluster has ", kMaxJobs,
                             " jobs, which is the limit."))});
    }
  }
  Decide(changed, now);
  SendStatus(worker);
}

// Its views come before its replicas, which are members of those.
void Resolver::Welcome(int worker, const Report& report) {
  for (size_t other = 0; other < report.known_devices.size(); ++other) {
    if (int& count = census_.workers[other].device_count; count == 0)
      count = report.known_devices[other];
  }
  std::map<std::string, std::shared_ptr<const View>> views = {{"", nullptr}};
  for (const Report::Replica& replica : report.replicas) {
    if (jobs_.contains(replica.job)) views[replica.job];
  }
  for (const auto& view : report.views) {
    views[view->job] = view;
    last_run_ = std::max(last_run_, view->run);
  }
  for (auto& [name, view] : views)
    FindOrAdd(name).OnConnected(worker, std::move(view));
}

void Resolver::OnDisconnect(int worker, absl::Time now) {
  census_.workers[worker].connected = false;
  census_.workers[worker].replicas.clear();
  Decide(AllNames(), now);
}

void Resolver::Tick(absl::Time now) {
  census_.clock.Advance(now);
  const std::vector<Census::Worker>& workers = census_.workers;
  for (int worker = 0; worker < std::ssize(workers); ++worker) {
    if (workers[worker].connected &&
        census_.clock.awake() - workers[worker].heard >
            census_.spec.heartbeat_timeout) {
      outbox_.Disconnect(worker);
      OnDisconnect(worker, now);
    }
  }
  Names waiting;
  for (const auto& [name, job] : jobs_) {
    if (job.waits()) waiting.insert(name);
  }
  Decide(waiting, now);
  for (int worker = 0; worker < std::ssize(workers); ++worker) {
    if (!workers[worker].connected || now < next_status_[worker]) continue;
    next_status_[worker] = now + HeartbeatInterval(census_.spec);
    SendStatus(worker);
  }
}

void Resolver::Announce(int worker, Announcement news) {
  outbox_.Announce(worker, std::move(news));
}

// An odd multiplier maps different incarnations far apart.
uint64_t Resolver::NextGroupKey() {
  return incarnation_ * 0x9e3779b97f4a7c15U + ++grants_;
}

bool Resolver::MayTurnAway() {
  constexpr absl::Duration kTimeToLeave = absl::Milliseconds(200);
  if (census_.clock.awake() - last_turned_away_ < kTimeToLeave) return false;
  last_turned_away_ = census_.clock.awake();
  return true;
}

JobResolver& Resolver::FindOrAdd(const std::string& name) {
  return jobs_
      .try_emplace(name, name, census_, static_cast<JobResolver::Host&>(*this))
      .first->second;
}

Resolver::Names Resolver::AllNames() const {
  Names names;
  for (const auto& [name, job] : jobs_) names.insert(name);
  return names;
}

void Resolver::Decide(const Names& names, absl::Time now) {
  for (const std::string& name : names) {
    const auto job = jobs_.find(name);
    if (job == jobs_.end()) continue;
    // At the next tick, so that many changes at once cost each worker one
    // message.
    if (job->second.Decide(now)) {
      for (const int worker : job->second.workers())
        next_status_[worker] = absl::InfinitePast();
    }
    if (!job->second.over() || name.empty()) continue;
    jobs_.erase(job);
    if (store_ != nullptr) store_->Put(name, nullptr);
  }
}

void Resolver::SendStatus(int worker) {
  ClusterStatus status = {.store_fault = census_.store_fault};
  for (const Census::Worker& each : census_.workers)
    status.devices.push_back(each.device_count);
  for (const auto& [name, job] : jobs_) {
    if (job.workers().contains(worker)) status.jobs.push_back(job.status());
  }
  Announce(worker, std::move(status));
}

}  // namespace muster::cluster
