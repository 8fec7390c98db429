#include "client/cli/run/daemon_query.h"

#include <algorithm>
#include <string>
#include <tuple>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/channel/daemon_address.h"
#include "client/channel/worker_status.h"
#include "collectives/base/status_macros.h"

namespace muster::cli {
namespace {

// The launcher does nothing else meanwhile.
constexpr absl::Duration kQueryTimeout = absl::Milliseconds(250);

std::vector<absl::StatusOr<v1::WorkerStatus>> AskWorkers(
    const client::Daemons& daemons) {
  std::vector<std::string> addresses;
  addresses.reserve(daemons.spec().workers.size());
  for (const cluster::WorkerSpec& worker : daemons.spec().workers) {
    addresses.push_back(client::NearestWayTo(worker.address.ToString()));
  }
  return client::GetWorkerStatus(addresses, kQueryTimeout,
                                 daemons.credentials());
}

}  // namespace

absl::StatusOr<std::vector<int>> DeviceCounts(const client::Daemons& daemons,
                                              int self) {
  MUSTER_ASSIGN_OR_RETURN(
      const v1::WorkerStatus status,
      client::GetWorkerStatus(
          {client::NearestWayTo(
              daemons.spec().workers[self].address.ToString())},
          kQueryTimeout, daemons.credentials())
          .front());
  std::vector<int> counts;
  for (const auto& peer : status.workers()) counts.push_back(peer.devices());
  counts.resize(daemons.spec().workers.size());
  return counts;
}

bool AllKnowDeviceCounts(const client::Daemons& daemons) {
  for (const absl::StatusOr<v1::WorkerStatus>& status : AskWorkers(daemons)) {
    if (absl::IsUnavailable(status.status())) continue;
    if (!status.ok()) return false;
    for (const auto& peer : status->workers()) {
      if (peer.devices() == 0) return false;
    }
  }
  return true;
}

std::vector<int> StrandedRanks(const client::Daemons& daemons) {
  std::vector<int> ranks;
  for (const absl::StatusOr<v1::WorkerStatus>& status : AskWorkers(daemons)) {
    // A daemon that is gone has no replicas, but a slow one may.
    if (absl::IsUnavailable(status.status())) continue;
    if (!status.ok()) return {};
    int rank = 0;
    for (const auto& peer : status->workers()) {
      if (peer.task() == status->task()) break;
      rank += peer.devices();
    }
    for (const v1::DeviceStatus& device : status->devices()) {
      if (device.state() == v1::DeviceStatus::WAITING && !device.has_rank()) {
        ranks.push_back(rank);
      } else if (device.state() != v1::DeviceStatus::FREE) {
        return {};
      }
      ++rank;
    }
  }
  return ranks;
}

int SizeOfLastEpoch(const client::Daemons& daemons) {
  std::tuple<uint64_t, int64_t, int> newest;
  for (const absl::StatusOr<v1::WorkerStatus>& status : AskWorkers(daemons)) {
    if (!status.ok()) continue;
    const v1::LastEpoch& last = status->last_epoch();
    newest = std::max(newest, {last.run(), last.epoch(), last.size()});
  }
  return std::get<2>(newest);
}

}  // namespace muster::cli
