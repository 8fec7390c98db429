#include "server/daemon/own_addresses.h"

#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cluster/host/interface.h"
#include "cluster/spec/diagnostic.h"
#include "cluster/spec/environment.h"

namespace muster::server {
namespace {

// A launcher's first node may call itself localhost while the others call it by
// name, and nothing there tells that from a job that is all on one machine.
// Whoever describes a job itself knows which it is.
bool MayHaveRemotePeers(const cluster::Environment& environment,
                        const DaemonConfig& config) {
  const bool may_listen =
      !config.credentials.empty() ||
      cluster::ChooseSecurity(environment, config.spec.security)
          .value_or(cluster::Security())
          .insecure;
  return config.launch && may_listen &&
         !environment.Has(cluster::kGivenVariables);
}

}  // namespace

absl::Status ChooseOwnAddresses(const cluster::Environment& environment,
                                bool was_given, DaemonConfig& config) {
  constexpr char kName[] = "MUSTER_INTERFACE";
  cluster::Address& listen = config.listen;
  std::optional<cluster::Address> chosen;
  if (environment.Has(kName)) {
    absl::StatusOr<std::string> ip =
        cluster::AddressOfInterface(environment.Get(kName));
    if (!ip.ok()) return cluster::Location{kName}.Prefix(ip.status());
    chosen = cluster::Address{*std::move(ip), listen.port};
  }
  if (!was_given && !(chosen && chosen->IsLoopback()) &&
      MayHaveRemotePeers(environment, config)) {
    listen.host = "::";
  }
  if (listen.IsLoopback()) return absl::OkStatus();

  if (chosen) {
    if (!listen.IsWildcard() && listen != *chosen) {
      return absl::InvalidArgumentError(absl::StrCat(
          kName, " has peers reach this daemon at ", chosen->ToString(),
          ", but --listen has it listen only on ", listen.ToString(), "."));
    }
    config.contact = {.addresses = {*chosen}, .exclusive = true};
  } else if (config.launch && listen.IsWildcard()) {
    for (std::string& ip : cluster::AddressesOfThisHost()) {
      if (config.contact.addresses.size() == Contact::kMostAddresses) break;
      config.contact.addresses.push_back({std::move(ip), listen.port});
    }
  }
  return absl::OkStatus();
}

}  // namespace muster::server
