#include "cluster/discovery/discovery.h"

#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "cluster/discovery/kubernetes.h"
#include "cluster/discovery/launchers.h"
#include "cluster/file/cluster_file.h"
#include "cluster/host/small_file.h"
#include "cluster/spec/diagnostic.h"
#include "collectives/base/status_macros.h"

namespace muster::cluster {
namespace {

constexpr char kTfConfig[] = "TF_CONFIG";

bool HasTfConfig(const Environment& environment) {
  return SaysAnything(environment.Get(kTfConfig));
}

absl::StatusOr<Discovery> ReadTfConfig(const Environment& environment) {
  MUSTER_ASSIGN_OR_RETURN(
      ClusterSpec spec,
      ParseClusterFile(environment.Get(kTfConfig), kTfConfig));
  return Discovery{.spec = std::move(spec)};
}

struct Source {
  const char* name;
  bool (*is_there)(const Environment&);
  absl::StatusOr<Discovery> (*read)(const Environment&);
};

// What a person wrote comes first. Then comes the innermost launcher: srun or a
// pod may run mpirun, and any of them torchrun or deepspeed.
constexpr Source kSources[] = {{kTfConfig, HasTfConfig, ReadTfConfig},
                               {"torchrun", IsTorchrun, ReadTorchrun},
                               {"DeepSpeed", IsDeepSpeed, ReadDeepSpeed},
                               {"Open MPI", IsOpenMpi, ReadOpenMpi},
                               {"Hydra", IsHydra, ReadHydra},
                               {"Slurm", IsSlurm, ReadSlurm},
                               {"Kubernetes", IsKubernetes, ReadKubernetes}};

absl::StatusOr<Discovery> ReadSource(const Source& source,
                                     const Environment& environment) {
  absl::StatusOr<Discovery> found = source.read(environment);
  if (!found.ok()) {
    if (absl::StartsWith(found.status().message(), kTfConfig)) return found;
    return Location{source.name}.Prefix(found.status());
  }
  found->source = source.name;
  if (found->launch) found->spec.devices = found->launch->local_size;
  return found;
}

absl::StatusOr<Discovery> ReadDefault(const Environment& environment) {
  if (environment.Has("MUSTER_WORKERS")) {
    return absl::InvalidArgumentError(
        "MUSTER_WORKERS is for a Kubernetes pod, and KUBERNETES_SERVICE_HOST "
        "is not set; elsewhere, list the workers in a cluster file");
  }
  absl::StatusOr<int> port = kDefaultPort;
  if (environment.Has("MUSTER_PORT")) {
    port = environment.GetNumber("MUSTER_PORT", 1, Address::kMaxPort);
  }
  if (!port.ok()) return port.status();
  return Discovery{
      .source = kDefaultSource,
      .spec = {.workers = {{{"worker", 0}, {"127.0.0.1", *port}}}}};
}

// `source` is the first that is there, if any is.
absl::StatusOr<Discovery> ReadWithFile(const std::string& path,
                                       const Source* source,
                                       const Environment& environment) {
  MUSTER_ASSIGN_OR_RETURN(const std::string bytes,
                          ReadSmallFile(path, "cluster file"));
  Discovery found = {.source = path};
  if (source != nullptr && HoldsOnlySettings(bytes)) {
    MUSTER_ASSIGN_OR_RETURN(found, ReadSource(*source, environment));
    MUSTER_ASSIGN_OR_RETURN(found.spec, ParseSettings(bytes, path, found.spec));
  } else {
    MUSTER_ASSIGN_OR_RETURN(found.spec, ParseClusterFile(bytes, path));
  }
  AnchorPaths(path, found.spec.security);
  return found;
}

// "node-a" and "node-a.example.org" name one host.
bool IsSameHost(absl::string_view one, absl::string_view other) {
  if (one.size() > other.size()) std::swap(one, other);
  return !one.empty() && absl::StartsWithIgnoreCase(other, one) &&
         (one.size() == other.size() || other[one.size()] == '.');
}

}  // namespace

absl::StatusOr<int> Discovery::FindSelf(const Environment& environment) const {
  const std::string task = environment.Get("MUSTER_TASK");
  absl::StatusOr<int> self = spec.FindSelf(task);
  if (self.ok() || !task.empty() || spec.task) return self;
  std::vector<int> here;
  for (int index = 0; index < std::ssize(spec.workers); ++index) {
    if (IsSameHost(spec.workers[index].address.host, environment.host_name())) {
      here.push_back(index);
    }
  }
  if (here.size() == 1) return here.front();
  return self;
}

Environment ClusterFlags::ToEnvironment() const {
  Environment environment = Environment::OfThisProcess();
  environment.Override("MUSTER_CLUSTER", cluster);
  environment.Override("MUSTER_TASK", task);
  environment.Override("MUSTER_TLS_DIR", security.tls_dir);
  environment.Override("MUSTER_TOKEN_FILE", security.token_file);
  if (!security.token_file.empty()) environment.Set("MUSTER_TOKEN", "");
  if (security.insecure) environment.Set("MUSTER_INSECURE", "1");
  environment.Override("MUSTER_SOCKET_USERS",
                       absl::StrJoin(security.socket_users, ","));
  return environment;
}

absl::Status ChooseEtcd(const Environment& environment, ClusterSpec& spec) {
  if (!environment.Has("MUSTER_ETCD")) return absl::OkStatus();
  const Location variable = {"MUSTER_ETCD"};
  auto members = EtcdMember::ParseAll(environment.Get("MUSTER_ETCD"));
  if (!members.ok()) return variable.Prefix(members.status());
  if (members->empty()) return variable.Error("lists no address");
  if (spec.resolver) {
    return variable.Error(
        "with etcd the workers elect their resolver; unset it, or remove "
        "\"resolver\" from the cluster file");
  }
  spec.etcd = *std::move(members);
  return absl::OkStatus();
}

absl::StatusOr<Discovery> Discover(const Environment& environment) {
  std::vector<const Source*> present;
  for (const Source& source : kSources) {
    if (source.is_there(environment)) present.push_back(&source);
  }
  const Source* first = present.empty() ? nullptr : present.front();
  const std::string path = environment.Get("MUSTER_CLUSTER");
  MUSTER_ASSIGN_OR_RETURN(Discovery found,
                          !path.empty() ? ReadWithFile(path, first, environment)
                          : first != nullptr ? ReadSource(*first, environment)
                                             : ReadDefault(environment));
  for (const Source* source : present) {
    if (found.source != source->name) found.overruled.push_back(source->name);
  }
  if (environment.Has("MUSTER_DEVICES")) {
    absl::StatusOr<Devices> devices =
        Devices::Parse(environment.Get("MUSTER_DEVICES"));
    if (!devices.ok()) {
      return Location{"MUSTER_DEVICES"}.Prefix(devices.status());
    }
    found.spec.devices = *std::move(devices);
  }
  MUSTER_RETURN_IF_ERROR(ChooseEtcd(environment, found.spec));
  return found;
}

}  // namespace muster::cluster
