#include "muster/local_cluster.h"

#include <thread>
#include <utility>

#include "client/launch/daemons.h"
#include "cluster/security/credentials.h"
#include "collectives/base/mutex.h"
#include "collectives/base/status_macros.h"

namespace muster {

absl::StatusOr<LocalCluster> LocalCluster::Start(
    const LocalClusterOptions& options) {
  std::vector<cluster::Devices> devices;
  for (const std::string& names : options.named_devices) {
    MUSTER_ASSIGN_OR_RETURN(cluster::Devices parsed,
                            cluster::Devices::Parse(names));
    devices.push_back(std::move(parsed));
  }
  if (devices.empty())
    devices.assign(options.devices.begin(), options.devices.end());
  MUSTER_ASSIGN_OR_RETURN(
      cluster::Credentials credentials,
      cluster::ReadOrMakeCredentials(cluster::Environment::OfThisProcess()));
  MUSTER_ASSIGN_OR_RETURN(
      std::unique_ptr<client::Daemons> daemons,
      client::Daemons::Start({.devices = std::move(devices),
                              .daemon = options.daemon,
                              .credentials = std::move(credentials)}));
  return LocalCluster(std::move(daemons));
}

LocalCluster::LocalCluster(std::unique_ptr<client::Daemons> daemons)
    : daemons_(std::move(daemons)) {}

LocalCluster::LocalCluster(LocalCluster&&) noexcept = default;
LocalCluster& LocalCluster::operator=(LocalCluster&&) noexcept = default;
LocalCluster::~LocalCluster() = default;

int LocalCluster::size() const { return daemons_->size(); }

ConnectOptions LocalCluster::OptionsFor(int rank) const {
  return daemons_->OptionsFor(rank);
}

absl::Status LocalCluster::Run(
    const std::function<absl::Status(Group&)>& replica) const {
  Mutex mutex;
  absl::Status first_error;
  const auto run = [&](int rank) {
    absl::StatusOr<Group> group = Group::Connect(OptionsFor(rank));
    const absl::Status status = group.ok() ? replica(*group) : group.status();
    // The group closes after this, so a cause is recorded before the errors
    // that this replica's leaving gives the others.
    const MutexLock lock(mutex);
    first_error.Update(status);
  };
  std::vector<std::thread> threads;
  threads.reserve(size());
  for (int rank = 0; rank < size(); ++rank) threads.emplace_back(run, rank);
  for (std::thread& thread : threads) thread.join();
  return first_error;
}

}  // namespace muster
