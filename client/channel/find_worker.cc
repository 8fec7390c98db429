#include "client/channel/find_worker.h"

#include <algorithm>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/channel/daemon_address.h"
#include "client/channel/worker_status.h"
#include "client/os/interruption.h"
#include "cluster/discovery/discovery.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/base/status_macros.h"

namespace muster::client {
namespace {

absl::StatusOr<v1::WorkerStatus> AskIfTrusted(
    const std::string& address, const cluster::Credentials& credentials,
    absl::Duration timeout) {
  if (const absl::StatusOr<DaemonAddress> parsed =
          DaemonAddress::Parse(address);
      parsed.ok() && parsed->tcp) {
    MUSTER_RETURN_IF_ERROR(credentials.CheckListener(*parsed->tcp));
  }
  return GetWorkerStatus({address}, timeout, credentials)[0];
}

absl::StatusOr<v1::WorkerStatus> AwaitWorker(
    const std::string& address, absl::Duration timeout,
    const cluster::Environment& environment,
    const std::optional<cluster::SocketAcl>& local_users) {
  const absl::Time deadline =
      cluster::MonotonicNow() + std::min(kDaemonPatience, timeout);
  for (;;) {
    const absl::Duration left = deadline - cluster::MonotonicNow();
    const std::string way = NearestWayTo(address);
    MUSTER_ASSIGN_OR_RETURN(cluster::Credentials credentials,
                            CredentialsFor(way, environment));
    credentials.local_users = local_users;
    absl::StatusOr<v1::WorkerStatus> status = AskWorker(way, credentials, left);
    // A daemon that has just started has its socket by now.
    if (absl::IsUnauthenticated(status.status()) && way == address &&
        NearestWayTo(address) != address) {
      continue;
    }
    if (!absl::IsUnavailable(status.status()) ||
        cluster::MonotonicNow() + kRetryPeriod >= deadline) {
      return status;
    }
    if (Interruption::HasCome()) return Interrupted();
    absl::SleepFor(kRetryPeriod);
  }
}

}  // namespace

absl::StatusOr<cluster::Credentials> CredentialsFor(
    const std::string& address, const cluster::Environment& environment) {
  if (absl::StartsWith(address, "unix:")) return cluster::Credentials();
  cluster::Security security;
  if (environment.Has("MUSTER_CLUSTER")) {
    MUSTER_ASSIGN_OR_RETURN(const cluster::Discovery found,
                            cluster::Discover(environment));
    security = found.spec.security;
  }
  return cluster::ReadCredentials(environment, security);
}

absl::StatusOr<v1::WorkerStatus> AskWorker(
    const std::string& address, const cluster::Credentials& credentials,
    absl::Duration patience) {
  absl::StatusOr<v1::WorkerStatus> status = AskIfTrusted(
      address, credentials, std::max(patience, absl::Milliseconds(500)));
  if (absl::IsUnauthenticated(status.status()) ||
      absl::IsPermissionDenied(status.status())) {
    return absl::Status(status.status().code(),
                        absl::StrCat("Cannot use the daemon at ", address, ". ",
                                     status.status().message()));
  }
  if (!status.ok()) {
    return absl::UnavailableError(absl::StrCat("No daemon answers at ", address,
                                               " (", status.status().message(),
                                               "). Is musterd running there?"));
  }
  if (status->devices().empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("The daemon at ", address,
                     " is only the resolver. Connect to a worker."));
  }
  return status;
}

absl::StatusOr<v1::WorkerStatus> FindWorker(
    const std::string& address, absl::Duration timeout,
    const cluster::Environment& environment) {
  return AwaitWorker(address, timeout, environment, std::nullopt);
}

absl::StatusOr<v1::WorkerStatus> FindOwnWorker(
    const std::string& address, absl::Duration timeout,
    const cluster::Environment& environment, const cluster::Security& file) {
  MUSTER_ASSIGN_OR_RETURN(const cluster::Security security,
                          cluster::ChooseSecurity(environment, file));
  if (security.insecure) return FindWorker(address, timeout, environment);
  MUSTER_ASSIGN_OR_RETURN(const cluster::SocketAcl acl,
                          cluster::SocketAcl::Parse(security.socket_users));
  return AwaitWorker(address, timeout, environment, acl);
}

}  // namespace muster::client
