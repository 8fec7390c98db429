#include "client/connect.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/daemon_address.h"
#include "client/environment.h"
#include "client/host_daemon.h"
#include "client/interruption.h"
#include "client/timeout.h"
#include "client/worker_status.h"
#include "cluster/credentials.h"
#include "cluster/discovery.h"
#include "muster/local_cluster.h"

namespace muster::client {
namespace {

using Attached = absl::StatusOr<std::shared_ptr<Session>>;

// Only TCP needs any, so only it is held up by a bad file.
absl::StatusOr<cluster::Credentials> CredentialsFor(
    const std::string& address, const cluster::Environment& environment) {
  if (absl::StartsWith(address, "unix:")) return cluster::Credentials();
  cluster::Security security;
  if (environment.Has("MUSTER_CLUSTER")) {
    const absl::StatusOr<cluster::Discovery> found =
        cluster::Discover(environment);
    if (!found.ok()) return found.status();
    security = found->spec.security;
  }
  return cluster::ReadCredentials(environment, security);
}

absl::StatusOr<v1::WorkerStatus> AskIfTrusted(
    const std::string& address, const cluster::Credentials& credentials,
    absl::Duration timeout) {
  if (const absl::StatusOr<DaemonAddress> parsed =
          DaemonAddress::Parse(address);
      parsed.ok() && parsed->tcp) {
    absl::Status verdict = credentials.CheckListener(*parsed->tcp);
    if (!verdict.ok()) return verdict;
  }
  return GetWorkerStatus({address}, timeout, credentials)[0];
}

// UNAVAILABLE if nothing answers.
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

class Connector {
 public:
  // The options have their defaults filled in. `spent` of the timeout is gone.
  Connector(ConnectOptions options, DaemonAddress address,
            const cluster::Environment& environment, absl::Duration spent)
      : options_(std::move(options)),
        address_(std::move(address)),
        environment_(environment),
        spent_(spent) {}

  Attached Connect() {
    for (;;) {
      Attached attached = TryChannels();
      const absl::Duration patience = !answered_ ? kDaemonPatience
                                      : absl::IsAlreadyExists(attached.status())
                                          ? kDevicePatience
                                          : absl::ZeroDuration();
      if (waited() + kRetryPeriod >= std::min(patience, *options_.timeout)) {
        return attached;
      }
      if (Interruption::HasCome()) return Interrupted();
      absl::SleepFor(kRetryPeriod);
    }
  }

 private:
  absl::Duration waited() const { return cluster::MonotonicNow() - start_; }

  // The first try needs no gRPC, which a program that forks is better without.
  Attached TryChannels() {
    answered_ = false;
    if (options_.shared_memory) {
      Attached attached = Try(Channel::OpenLocal(address_.socket, 0));
      if (answered_) return attached;
    }
    if (absl::Status read = ReadCredentialsOnce(); !read.ok()) {
      answered_ = true;
      return read;
    }
    const absl::StatusOr<v1::WorkerStatus> status =
        AskWorker(options_.address, address_.credentials,
                  std::min(kDaemonPatience, *options_.timeout) - waited());
    if (options_.shared_memory && absl::IsUnauthenticated(status.status())) {
      // A daemon opens its socket before it answers at its port, so one that
      // has just started has it by now.
      Attached attached = Try(Channel::OpenLocal(address_.socket, 0));
      if (answered_) return attached;
    }
    if (!status.ok()) {
      answered_ = !absl::IsUnavailable(status.status());
      return status.status();
    }
    if (options_.shared_memory && !status->socket().empty() &&
        status->incarnation() != 0) {
      Attached attached =
          Try(Channel::OpenLocal(status->socket(), status->incarnation()));
      if (answered_) return attached;
    }
    return Try(Channel::OpenRemote(address_));
  }

  absl::Status ReadCredentialsOnce() {
    if (!address_.credentials.empty()) return absl::OkStatus();
    absl::StatusOr<cluster::Credentials> credentials =
        CredentialsFor(options_.address, environment_);
    if (!credentials.ok()) return credentials.status();
    address_.credentials = *std::move(credentials);
    return absl::OkStatus();
  }

  Attached Try(std::unique_ptr<Channel> channel) {
    if (channel == nullptr) {
      return absl::UnavailableError(
          absl::StrCat("Cannot connect to ", options_.address, "."));
    }
    std::shared_ptr<Session> session = Session::Create(
        std::move(channel), options_.address, *options_.timeout);
    const absl::Status status = session->Attach(
        options_.device,
        std::max(*options_.timeout - spent_ - waited(), kRetryPeriod));
    answered_ = session->heard();
    if (!status.ok()) return status;
    return session;
  }

  const ConnectOptions options_;
  DaemonAddress address_;
  const cluster::Environment& environment_;
  const absl::Duration spent_;
  const absl::Time start_ = cluster::MonotonicNow();
  bool answered_ = false;  // Whether the last try would fare no better again.
};

absl::StatusOr<v1::WorkerStatus> AwaitWorker(
    const std::string& address, absl::Duration timeout,
    const cluster::Environment& environment,
    const std::optional<cluster::SocketAcl>& local_users) {
  const absl::Time deadline =
      cluster::MonotonicNow() + std::min(kDaemonPatience, timeout);
  for (;;) {
    const absl::Duration left = deadline - cluster::MonotonicNow();
    const std::string way = NearestWayTo(address);
    absl::StatusOr<cluster::Credentials> credentials =
        CredentialsFor(way, environment);
    if (!credentials.ok()) return credentials.status();
    credentials->local_users = local_users;
    absl::StatusOr<v1::WorkerStatus> status =
        AskWorker(way, *credentials, left);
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

absl::StatusOr<v1::WorkerStatus> FindWorker(
    const std::string& address, absl::Duration timeout,
    const cluster::Environment& environment) {
  return AwaitWorker(address, timeout, environment, std::nullopt);
}

absl::StatusOr<v1::WorkerStatus> FindOwnWorker(
    const std::string& address, absl::Duration timeout,
    const cluster::Environment& environment, const cluster::Security& file) {
  const absl::StatusOr<cluster::Security> security =
      cluster::ChooseSecurity(environment, file);
  if (!security.ok()) return security.status();
  if (security->insecure) return FindWorker(address, timeout, environment);
  const absl::StatusOr<cluster::SocketAcl> acl =
      cluster::SocketAcl::Parse(security->socket_users);
  if (!acl.ok()) return acl.status();
  return AwaitWorker(address, timeout, environment, *acl);
}

Attached Connect(const ConnectOptions& given) {
  ConnectOptions options = given;
  if (options.address.empty())
    options.address = EnvironmentVariable("MUSTER_ADDRESS");
  if (options.device.empty())
    options.device = EnvironmentVariable("MUSTER_DEVICE");
  const absl::StatusOr<absl::Duration> timeout =
      TimeoutOrDefault(options.timeout);
  if (!timeout.ok()) return timeout.status();
  options.timeout = *timeout;

  cluster::Environment environment = cluster::Environment::OfThisProcess();
  environment.Override("MUSTER_TOKEN", options.token);
  environment.Override("MUSTER_TLS_DIR", options.tls_dir);

  const absl::Time start = cluster::MonotonicNow();
  absl::StatusOr<std::optional<HostDaemon>> host = std::nullopt;
  if (options.address.empty()) host = JoinHostDaemon(environment, *timeout);
  if (!host.ok()) return host.status();
  const absl::Duration spent = cluster::MonotonicNow() - start;
  const bool chose_device = !options.device.empty();
  std::shared_ptr<LocalCluster> own_cluster;
  if (const std::optional<HostDaemon>& daemon = *host) {
    options.address = daemon->address;
    if (!chose_device) options.device = daemon->device;
  } else if (options.address.empty()) {
    const absl::StatusOr<std::string> device = LoneDevice(environment);
    if (!device.ok()) return device.status();
    absl::StatusOr<LocalCluster> started =
        LocalCluster::Start({.named_devices = {*device}});
    if (!started.ok()) return started.status();
    own_cluster = std::make_shared<LocalCluster>(*std::move(started));
    options.address = NearestWayTo(own_cluster->OptionsFor(0).address);
  }
  absl::StatusOr<DaemonAddress> address = DaemonAddress::Parse(options.address);
  if (!address.ok()) return address.status();
  Attached attached =
      Connector(std::move(options), *std::move(address), environment, spent)
          .Connect();
  if (!attached.ok()) return attached;
  (*attached)->Own(std::move(own_cluster));
  if (const std::optional<HostDaemon>& daemon = *host) {
    const Position position = (*attached)->position();
    if (absl::Status status = daemon->CheckSize(position.size); !status.ok()) {
      return status;
    }
    if (!chose_device) daemon->WarnIfRenumbered(position.rank, position.size);
  }
  if (given.address.empty()) {
    WarnIfAlone(environment, (*attached)->position().size);
  }
  return attached;
}

}  // namespace muster::client
