#include "server/worker/resolver_client.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace muster::server {

void ResolverClient::OnUp(Views views) {
  connected_ = true;
  refusal_.clear();
  heard_ = clock_.awake();
  Report(std::move(views));
}

void ResolverClient::OnDown(absl::string_view refusal) {
  connected_ = false;
  refusal_ = std::string(refusal);
}

void ResolverClient::OnStatus(const cluster::ClusterStatus& status) {
  device_counts_ = status.devices;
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

void ResolverClient::Report(Views views) {
  reported_ = clock_.awake();
  if (!connected_) return;
  cluster::Report report{.devices = self_.devices, .views = std::move(views)};
  for (const std::optional<Replica>& replica : devices_) {
    if (replica)
      report.replicas.emplace_back(replica->state).waiting &=
          !replica->contested;
  }
  network_.SendReport(report);
}

std::string ResolverClient::DescribeSilence() const {
  const cluster::ClusterSpec& spec = self_.spec;
  return absl::StrCat(
      "the resolver (",
      spec.resolver ? spec.resolver->ToString()
                    : absl::StrCat("in ", spec.workers[0].task.ToString(), ", ",
                                   spec.workers[0].address.ToString()),
      refusal_.empty() ? ") does not answer" : ") refuses this worker: ",
      refusal_);
}

}  // namespace muster::server
