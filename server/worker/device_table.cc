#include "server/worker/device_table.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cluster/resolver/census.h"
#include "cluster/spec/device.h"
#include "collectives/base/errors.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"

namespace muster::server {

absl::Status Validate(const AttachRequest& request) {
  MUSTER_RETURN_IF_ERROR(cluster::ValidateName("job", request.job));
  MUSTER_RETURN_IF_ERROR(cluster::ValidateName("member", request.name));
  MUSTER_RETURN_IF_ERROR(cluster::ValidateName("launch", request.launch.id));
  MUSTER_RETURN_IF_ERROR(cluster::Validate(request.terms));
  if (!request.launch.id.empty())
    return cluster::Validate(cluster::Terms{.size = request.launch.size,
                                            .rank = request.launch.rank});
  if (!request.job.empty() || request.terms == cluster::Terms())
    return absl::OkStatus();
  return collectives::Invalid(
      "size, min_size and rank are for a job with a name. Give it one, as "
      "`job` or in MUSTER_JOB, so that no other run can join it.");
}

absl::StatusOr<std::vector<int>> DeviceTable::Acceptable(
    const AttachRequest& request) const {
  if (!request.device.empty()) {
    MUSTER_ASSIGN_OR_RETURN(
        const int device,
        cluster::ParseDevice(request.device, self_.task(), self_.devices));
    return std::vector{device};
  }
  std::vector<int> devices(size());
  std::iota(devices.begin(), devices.end(), 0);
  return devices;
}

absl::Status DeviceTable::ExplainHeld(const std::vector<int>& devices) const {
  std::vector<const cluster::Report::Replica*> holders;
  holders.reserve(devices.size());
  for (const int device : devices) holders.push_back(&replicas_[device]->state);
  const bool has_no_name = std::ranges::any_of(
      holders, [](const auto* holder) { return holder->job.empty(); });
  return absl::AlreadyExistsError(absl::StrCat(
      std::ssize(devices) < size()
          ? "The device is taken, as it has a replica already:"
          : absl::StrCat("Every device of ", self_.task().ToString(),
                         " has a replica already; it has ", size(), "."),
      cluster::DescribeHolders(holders, self_.spec),
      has_no_name ? "\n  If that is another run, give each a name of its own "
                    "in MUSTER_JOB, and devices of its own."
                  : ""));
}

Replica& DeviceTable::Take(int device, AttachRequest request,
                           Listener& listener) {
  constexpr size_t kMostHostBytes = 255;
  request.host = collectives::Printable(request.host, kMostHostBytes);
  request.label =
      collectives::Printable(request.label, collectives::kMaxNameBytes);
  const std::optional<int> gpu = self_.devices.GpuAt(device);
  Replica& replica = replicas_[device].emplace();
  replica.state.member = {
      .worker = self_.index,
      .worker_incarnation = self_.incarnation,
      .device = device,
      .incarnation = ++incarnations_,
      .host = request.host,
      .pid = request.pid,
      .gpu = gpu ? std::optional(self_.gpus.at(*gpu)) : std::nullopt,
      .name = request.name};
  replica.listener = &listener;
  replica.request = std::move(request);
  replica.rank =
      absl::FailedPreconditionError("The replica has not joined yet.");
  return replica;
}

}  // namespace muster::server
