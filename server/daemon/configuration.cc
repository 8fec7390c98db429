#include "server/daemon/configuration.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "cluster/security/certificate.h"
#include "cluster/spec/diagnostic.h"
#include "collectives/base/status_macros.h"
#include "server/daemon/own_addresses.h"
#include "server/worker/network.h"

namespace muster::server {
namespace {

// Fills in who the daemon is, and returns the address that others know it by.
absl::StatusOr<cluster::Address> TakePlace(
    const cluster::Discovery& found, const cluster::Environment& environment,
    DaemonConfig& config) {
  const cluster::ClusterSpec& spec = config.spec;
  if (found.launch && found.launch->enrolls) {
    const std::optional<cluster::Enrollment>& own = found.launch->enrollment;
    if (!own || environment.Has("MUSTER_TASK")) {
      return absl::InvalidArgumentError(absl::StrCat(
          "Under ", found.source,
          ", only the first process on each host may be musterd, and its rank "
          "decides its task."));
    }
    config.launch = found.launch;
    config.name = spec.task ? spec.task->ToString()
                            : absl::StrCat("of rank ", own->first_rank);
    return own->address;
  }
  if (environment.Get("MUSTER_TASK") == "resolver") {
    config.index = kResolverIndex;
    config.name = "resolver";
    if (spec.resolver) return *spec.resolver;
    return absl::InvalidArgumentError(
        "The cluster has no \"resolver\" address, so the resolver runs in the "
        "first worker.");
  }
  const absl::StatusOr<int> index = found.FindSelf(environment);
  if (!index.ok()) return index.status();
  config.index = *index;
  config.name = spec.workers[*index].task.ToString();
  return spec.workers[*index].address;
}

// A daemon whose address is a host's name listens on every interface, since
// that name may mean 127.0.1.1 on the host itself, or an address outside a
// container.
cluster::Address ListenAddressFor(const cluster::Address& own) {
  return own.IsLoopback() ? own : cluster::Address{"::", own.port};
}

absl::Status Protect(const cluster::Environment& environment,
                     const cluster::Address& own, DaemonConfig& config) {
  MUSTER_ASSIGN_OR_RETURN(
      const cluster::Security security,
      cluster::ChooseSecurity(environment, config.spec.security));
  absl::StatusOr<cluster::SocketAcl> acl =
      cluster::SocketAcl::Parse(security.socket_users);
  if (!acl.ok()) return acl.status();
  config.acl = *std::move(acl);
  absl::StatusOr<cluster::Credentials> credentials =
      cluster::ReadCredentials(environment, security);
  if (!credentials.ok()) return credentials.status();
  config.credentials = *std::move(credentials);
  if (!security.insecure) config.credentials.local_users = config.acl;

  if (const std::optional<cluster::Tls>& tls = config.credentials.tls) {
    const absl::Status serves = cluster::VerifyCertificate(
        tls->certificate, tls->authorities, cluster::TlsRole::kServer);
    const std::string path =
        absl::StrCat(tls->dir, "/", cluster::kCertificateFile);
    if (!serves.ok()) return cluster::Location{path}.Prefix(serves);
  }
  if (config.listen.IsLoopback()) return absl::OkStatus();
  return cluster::CheckProtection(own.IsLoopback() ? config.listen : own,
                                  config.credentials, security);
}

}  // namespace

absl::StatusOr<DaemonConfig> Configure(const DaemonFlags& flags) {
  cluster::Environment environment = flags.ToEnvironment();
  if (!flags.devices.empty()) environment.Set("MUSTER_DEVICES", "");
  MUSTER_ASSIGN_OR_RETURN(cluster::Discovery found,
                          cluster::Discover(environment));
  if (!flags.devices.empty()) {
    absl::StatusOr<cluster::Devices> devices =
        cluster::Devices::Parse(flags.devices);
    if (!devices.ok()) return devices.status();
    found.spec.devices = *std::move(devices);
  }

  std::optional<cluster::Address> listen;
  if (!flags.listen.empty()) {
    MUSTER_ASSIGN_OR_RETURN(listen, cluster::Address::Parse(flags.listen));
    // No other daemon expects this one anywhere else.
    if (found.source == cluster::kDefaultSource ||
        (found.launch && found.launch->on_one_host())) {
      found.spec.workers[0].address = *listen;
    }
  }

  DaemonConfig config{.spec = found.spec, .socket = flags.socket};
  MUSTER_ASSIGN_OR_RETURN(const cluster::Address own,
                          TakePlace(found, environment, config));
  config.listen = listen.value_or(ListenAddressFor(own));
  config.listen.host = config.listen.HostToLookUp();
  MUSTER_RETURN_IF_ERROR(Protect(environment, own, config));
  MUSTER_RETURN_IF_ERROR(
      ChooseOwnAddresses(environment, listen.has_value(), config));
  const absl::StatusOr<std::optional<cluster::Address>> metrics =
      ChooseMetricsAddress(flags.metrics, environment, config.spec,
                           config.index);
  if (!metrics.ok()) return metrics.status();
  config.metrics = *metrics;
  return config;
}

}  // namespace muster::server
