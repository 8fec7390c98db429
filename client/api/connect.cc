#include "client/api/connect.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/api/attach_request.h"
#include "client/channel/daemon_address.h"
#include "client/channel/find_worker.h"
#include "client/launch/host_daemon.h"
#include "client/os/interruption.h"
#include "client/os/timeout.h"
#include "cluster/security/credentials.h"
#include "cluster/spec/environment.h"
#include "collectives/base/status_macros.h"
#include "muster/local_cluster.h"

namespace muster::client {
namespace {

using Attached = absl::StatusOr<std::shared_ptr<Session>>;

class Connector {
 public:
  // The options have their defaults filled in. `spent` of the timeout is gone.
  Connector(ConnectOptions options, v1::Attach attach, DaemonAddress address,
            ExtraChecks checks, const cluster::Environment& environment,
            absl::Duration spent)
      : options_(std::move(options)),
        attach_(std::move(attach)),
        address_(std::move(address)),
        checks_(checks),
        environment_(environment),
        spent_(spent) {}

  Attached Connect() {
    for (;;) {
      Attached attached = TryChannels();
      const absl::Duration patience = !answered_       ? kDaemonPatience
                                      : may_ask_again_ ? kDevicePatience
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
      Attached attached = Try(OpenLocalChannel(address_.socket, 0));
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
      Attached attached = Try(OpenLocalChannel(address_.socket, 0));
      if (answered_) return attached;
    }
    if (!status.ok()) {
      answered_ = !absl::IsUnavailable(status.status());
      return status.status();
    }
    if (options_.shared_memory && !status->socket().empty() &&
        status->incarnation() != 0) {
      Attached attached =
          Try(OpenLocalChannel(status->socket(), status->incarnation()));
      if (answered_) return attached;
    }
    return Try(OpenRemoteChannel(address_));
  }

  absl::Status ReadCredentialsOnce() {
    if (!address_.credentials.empty()) return absl::OkStatus();
    MUSTER_ASSIGN_OR_RETURN(address_.credentials,
                            CredentialsFor(options_.address, environment_));
    return absl::OkStatus();
  }

  Attached Try(std::unique_ptr<Channel> channel) {
    if (channel == nullptr) {
      return absl::UnavailableError(
          absl::StrCat("Cannot connect to ", options_.address, "."));
    }
    std::shared_ptr<Session> session = Session::Create(
        std::move(channel), options_.address, *options_.timeout, checks_);
    attach_.set_timeout_seconds(absl::ToDoubleSeconds(
        std::max(*options_.timeout - spent_ - waited(), kRetryPeriod)));
    const absl::Status status = session->Attach(attach_);
    may_ask_again_ = session->may_ask_again();
    answered_ = session->heard();
    if (!status.ok()) return status;
    return session;
  }

  const ConnectOptions options_;
  v1::Attach attach_;
  DaemonAddress address_;
  const ExtraChecks checks_;
  const cluster::Environment& environment_;
  const absl::Duration spent_;
  const absl::Time start_ = cluster::MonotonicNow();
  bool answered_ = false;  // Whether the last try would fare no better again.
  bool may_ask_again_ = false;  // Whether it might all the same.
};

}  // namespace

Attached Connect(const ConnectOptions& given) {
  ConnectOptions options = given;
  if (options.address.empty())
    options.address = cluster::GetVariable("MUSTER_ADDRESS");
  MUSTER_ASSIGN_OR_RETURN(const absl::Duration timeout,
                          TimeoutOrDefault(options.timeout));
  options.timeout = timeout;
  MUSTER_ASSIGN_OR_RETURN(const ExtraChecks checks,
                          ExtraChecks::OfEnvironment());

  cluster::Environment environment = cluster::Environment::OfThisProcess();
  environment.Override("MUSTER_TOKEN", options.token);
  environment.Override("MUSTER_TLS_DIR", options.tls_dir);
  MUSTER_ASSIGN_OR_RETURN(v1::Attach attach, MakeAttach(options, environment));
  // Otherwise its group is whatever the environment describes.
  const bool has_own_terms =
      !options.job.empty() || options.size || options.min_size || options.rank;

  const absl::Time start = cluster::MonotonicNow();
  absl::StatusOr<std::optional<HostDaemon>> host = std::nullopt;
  if (options.address.empty() && has_own_terms && !attach.job().empty() &&
      HasNoCluster(environment)) {
    host = JoinJobDaemon(environment, attach.job(), timeout);
  } else if (options.address.empty()) {
    host = JoinHostDaemon(environment, timeout);
  }
  if (!host.ok()) return host.status();
  const absl::Duration spent = cluster::MonotonicNow() - start;
  const bool chose_device = !attach.device().empty();
  std::shared_ptr<void> kept;
  if (const std::optional<HostDaemon>& daemon = *host) {
    options.address = daemon->address;
    if (!chose_device) attach.set_device(daemon->device);
    kept = daemon->lease;
  } else if (options.address.empty()) {
    MUSTER_ASSIGN_OR_RETURN(const std::string device, LoneDevice(environment));
    MUSTER_ASSIGN_OR_RETURN(LocalCluster started,
                            LocalCluster::Start({.named_devices = {device}}));
    options.address = NearestWayTo(started.OptionsFor(0).address);
    kept = std::make_shared<LocalCluster>(std::move(started));
  }
  MUSTER_ASSIGN_OR_RETURN(DaemonAddress address,
                          DaemonAddress::Parse(options.address));
  Attached attached = Connector(std::move(options), std::move(attach),
                                std::move(address), checks, environment, spent)
                          .Connect();
  if (!attached.ok()) return attached;
  (*attached)->Own(std::move(kept));
  if (has_own_terms) return attached;
  if (const std::optional<HostDaemon>& daemon = *host) {
    const Position position = (*attached)->position();
    MUSTER_RETURN_IF_ERROR(daemon->CheckSize(position.size));
    if (!chose_device) daemon->WarnIfRenumbered(position.rank, position.size);
  }
  if (given.address.empty()) {
    WarnIfAlone(environment, (*attached)->position().size);
  }
  return attached;
}

}  // namespace muster::client
