#include "server/worker/resolver_client.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace muster::server {

void ResolverClient::OnElected(int worker) {
  holder_ = worker;
  OnDown("");
}

void ResolverClient::OnUp(Views views) {
  connected_ = true;
  resolvers_fault_.clear();
  refusal_.clear();
  heard_ = clock_.awake();
  Send({.views = std::move(views), .known_devices = device_counts_});
}

void ResolverClient::OnDown(absl::string_view refusal) {
  connected_ = false;
  refusal_ = std::string(refusal);
}

void ResolverClient::OnStatus(const cluster::ClusterStatus& status) {
  device_counts_ = status.devices;
  resolvers_fault_ = status.store_fault;
  heard_ = clock_.awake();
}

void ResolverClient::Tick() {
  if (connected_ && clock_.awake() - heard_ > self_.spec.heartbeat_timeout) {
    connected_ = false;
    network_.ResetResolverLink();
  }
  if (clock_.awake() - reported_ >= cluster::HeartbeatInterval(self_.spec))
    Report();
}

void ResolverClient::Send(cluster::Report report) {
  reported_ = clock_.awake();
  if (!connected_) return;
  report.devices = self_.devices;
  for (const std::optional<Replica>& replica : devices_) {
    if (replica)
      report.replicas.emplace_back(replica->state).waiting &=
          !replica->contested;
  }
  network_.SendReport(report);
}

std::string ResolverClient::address() const {
  if (!holder_) return "";
  const cluster::ClusterSpec& spec = self_.spec;
  return (spec.resolver ? *spec.resolver : spec.workers[*holder_].address)
      .ToString();
}

std::string ResolverClient::DescribeSilence() const {
  const cluster::ClusterSpec& spec = self_.spec;
  if (!holder_) return spec.DescribeEtcd() + " has yet to name a resolver";
  return absl::StrCat(
      "the resolver (",
      spec.resolver
          ? ""
          : absl::StrCat("in ", spec.workers[*holder_].task.ToString(), ", "),
      address(),
      refusal_.empty() ? ") does not answer" : ") refuses this worker: ",
      refusal_,
      spec.elects_resolver()
          ? absl::StrCat(", and ", spec.DescribeEtcd(), " has named no other")
          : "");
}

}  // namespace muster::server
