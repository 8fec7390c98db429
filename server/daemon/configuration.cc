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
  MUSTER_ASSIGN_OR_RETURN(const int index, found.FindSelf(environment));
  config.index = index;
  config.name = spec.workers[index].task.ToString();
  return spec.workers[index].address;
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
  MUSTER_ASSIGN_OR_RETURN(config.acl,
                          cluster::SocketAcl::Parse(security.socket_users));
  MUSTER_ASSIGN_OR_RETURN(config.credentials,
                          cluster::ReadCredentials(environment, security));
  if (!security.insecure) config.credentials.local_users = config.acl;
  if (config.spec.elects_resolver() || config.launch) {
    MUSTER_ASSIGN_OR_RETURN(
        config.etcd, cluster::EtcdConnection::ToAll(config.spec, security,
                                                    config.credentials));
  }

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
  environment.Override("MUSTER_DUMP_DIR", flags.dump_dir);
  MUSTER_ASSIGN_OR_RETURN(cluster::Discovery found,
                          cluster::Discover(environment));
  if (!flags.devices.empty()) {
    MUSTER_ASSIGN_OR_RETURN(found.spec.devices,
                            cluster::Devices::Parse(flags.devices));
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

  DaemonConfig config{.spec = found.spec,
                      .has_launcher = found.launch.has_value(),
                      .socket = flags.socket,
                      .dump_dir = environment.Get("MUSTER_DUMP_DIR")};
  MUSTER_ASSIGN_OR_RETURN(const cluster::Address own,
                          TakePlace(found, environment, config));
  config.listen = listen.value_or(ListenAddressFor(own));
  config.listen.host = config.listen.HostToLookUp();
  MUSTER_RETURN_IF_ERROR(Protect(environment, own, config));
  MUSTER_RETURN_IF_ERROR(
      ChooseOwnAddresses(environment, listen.has_value(), config));
  MUSTER_ASSIGN_OR_RETURN(config.metrics,
                          ChooseMetricsAddress(flags.metrics, environment,
                                               config.spec, config.index));
  return config;
}

}  // namespace muster::server
