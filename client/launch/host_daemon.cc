#include "client/launch/host_daemon.h"

#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/channel/find_worker.h"
#include "client/channel/worker_status.h"
#include "client/launch/daemons.h"
#include "client/launch/lease.h"
#include "cluster/discovery/discovery.h"
#include "cluster/discovery/job_size.h"
#include "cluster/discovery/launchers.h"
#include "cluster/host/stderr_writer.h"
#include "cluster/security/credentials.h"
#include "cluster/spec/diagnostic.h"
#include "cluster/spec/environment.h"
#include "collectives/base/stable_hash.h"
#include "collectives/base/status_macros.h"
#include "proto/shm/local_channel.h"

namespace muster::client {
namespace {

// Nothing if the process is on its own.
absl::StatusOr<std::optional<cluster::Discovery>> FindJob(
    const cluster::Environment& environment) {
  MUSTER_ASSIGN_OR_RETURN(cluster::Discovery found,
                          cluster::Discover(environment));
  MUSTER_RETURN_IF_ERROR(cluster::CheckNoUnknownJob(environment, found));
  // A job of one task may well be a shell, whose programs are strangers.
  const bool alone = found.launch && found.launch->size == 1 &&
                     !environment.Has("MUSTER_CLUSTER") &&
                     !environment.Has("MUSTER_DEVICES");
  if (alone || found.source == cluster::kDefaultSource) return std::nullopt;
  return found;
}

// One for each of the launcher's processes, since the group waits for them all.
absl::StatusOr<cluster::Devices> FirstDevices(cluster::Devices devices,
                                              int count) {
  if (devices.size() < count) {
    return absl::InvalidArgumentError(absl::StrCat(
        "The job has ", count, " processes on this host, but only ",
        devices.size(), " devices: ", devices.ToString(), "."));
  }
  devices.cpus = std::min(devices.cpus, count);
  devices.gpus.resize(count - devices.cpus);
  return devices;
}

// Whether something on this host listens where the daemon of `address` would.
bool IsPortTaken(const cluster::Address& address) {
  const std::string host =
      address.IsLoopback() ? address.HostToLookUp() : "0.0.0.0";
  return TryToBind({host, address.port}, AI_NUMERICHOST) == EADDRINUSE;
}

// Which worker of which cluster a daemon is.
struct Role {
  std::string ToString() const {
    return absl::StrCat(task, " of the cluster ", cluster::Quoted(name), " (",
                        absl::StrJoin(workers, ", "), ")");
  }
  bool operator==(const Role&) const = default;

  std::string name;
  std::string task;
  std::vector<std::string> workers;
};

Role RoleOf(const cluster::ClusterSpec& spec, int self) {
  Role role = {spec.name, spec.workers[self].task.ToString()};
  for (const cluster::WorkerSpec& worker : spec.workers) {
    role.workers.push_back(absl::StrCat(worker.task.ToString(), " at ",
                                        worker.address.ToString()));
  }
  return role;
}

Role RoleOf(const v1::WorkerStatus& status) {
  Role role = {status.cluster(), status.task()};
  for (const v1::WorkerStatus::Peer& worker : status.workers()) {
    role.workers.push_back(
        absl::StrCat(worker.task(), " at ", worker.address()));
  }
  return role;
}

class Joiner {
 public:
  Joiner(const cluster::Environment& environment, cluster::Discovery found)
      : environment_(environment), found_(std::move(found)) {}

  absl::StatusOr<HostDaemon> Join(absl::Duration timeout) && {
    MUSTER_RETURN_IF_ERROR(found_.launch ? ForLauncher() : ForTask());
    MUSTER_ASSIGN_OR_RETURN(const bool is_own,
                            Lease(absl::StrCat(found_.spec.Fingerprint(),
                                               environment_.host_name(), key_),
                                  timeout));
    if (!found_.launch) {
      MUSTER_ASSIGN_OR_RETURN(const std::vector<std::string> devices,
                              is_own ? ListedDevices() : AdoptDaemon());
      MUSTER_RETURN_IF_ERROR(FollowLauncher(devices));
    }
    return std::move(daemon_);
  }

  absl::StatusOr<HostDaemon> JoinNamed(const std::string& job,
                                       absl::Duration timeout) && {
    const cluster::Devices devices = environment_.Has("MUSTER_DEVICES")
                                         ? found_.spec.devices
                                         : cluster::kMaxDevicesPerWorker;
    flags_ = {"--devices", devices.ToString()};
    terms_.lasts_for_process = false;
    MUSTER_RETURN_IF_ERROR(KeepToThisHost());
    MUSTER_RETURN_IF_ERROR(Lease("job " + job, timeout).status());
    return std::move(daemon_);
  }

 private:
  // Returns false if somebody else's daemon is in its place.
  absl::StatusOr<bool> Lease(absl::string_view identity,
                             absl::Duration timeout) {
    terms_.timeout = timeout;
    terms_.name = absl::StrCat("@muster-job/", geteuid(), "/",
                               absl::Hex(collectives::StableHash(identity)));
    MUSTER_ASSIGN_OR_RETURN(
        Tenancy tenancy,
        TakeLease(terms_, [this](int listener) { return Start(listener); }));
    // Anyone can take an abstract name, so another's daemon must show who it
    // is.
    daemon_.address = tenancy.socket.empty() ? key_ : "unix:" + tenancy.socket;
    daemon_.lease = std::move(tenancy.lease);
    return !tenancy.socket.empty();
  }

  // Of a list of workers that somebody wrote, and may have started too.
  absl::Status ForTask() {
    MUSTER_ASSIGN_OR_RETURN(self_, found_.FindSelf(environment_));
    key_ = own_address().ToString();
    terms_.is_forestalled = [this] {
      return proto::ConnectTo(proto::DefaultSocketName(key_)).valid() ||
             IsPortTaken(own_address());
    };
    return absl::OkStatus();
  }

  const cluster::Address& own_address() const {
    return found_.spec.workers[self_].address;
  }

  std::vector<std::string> ListedDevices() const {
    std::vector<std::string> names(found_.spec.devices.size());
    for (int slot = 0; slot < std::ssize(names); ++slot) {
      names[slot] = found_.spec.devices.NameOf(slot);
    }
    return names;
  }

  // Returns the devices of the daemon that somebody else started, if it is this
  // task's.
  absl::StatusOr<std::vector<std::string>> AdoptDaemon() const {
    MUSTER_ASSIGN_OR_RETURN(const v1::WorkerStatus status, AskDaemon());
    const Role wanted = RoleOf(found_.spec, self_);
    if (const Role actual = RoleOf(status); actual != wanted) {
      return absl::FailedPreconditionError(absl::StrCat(
          "The daemon at ", key_, " is ", actual.ToString(), ", but ",
          found_.source, " makes this process ", wanted.ToString(),
          ". Stop that daemon, or choose another port."));
    }
    std::vector<std::string> names;
    for (const v1::DeviceStatus& device : status.devices()) {
      names.push_back(device.name());
    }
    return names;
  }

  absl::StatusOr<v1::WorkerStatus> AskDaemon() const {
    // Root's daemon may admit this user there, with no credentials.
    const std::string socket = proto::DefaultSocketName(key_);
    if (proto::PeerIsTrusted(proto::ConnectTo(socket).get())) {
      absl::StatusOr<v1::WorkerStatus> status = GetWorkerStatus(
          {"unix:" + socket}, std::min(kDaemonPatience, terms_.timeout))[0];
      if (status.ok()) return status;
    }
    absl::StatusOr<v1::WorkerStatus> status =
        FindOwnWorker(key_, terms_.timeout, environment_, found_.spec.security);
    if (!absl::IsUnavailable(status.status())) return status;
    return absl::UnavailableError(
        absl::StrCat("Cannot start a daemon, since its port or its socket is "
                     "already in use. ",
                     status.status().message()));
  }

  // The list says where the workers are, but a launcher may still have numbered
  // their processes. `devices` are this worker's.
  absl::Status FollowLauncher(const std::vector<std::string>& devices) {
    const std::optional<cluster::Launch> launch =
        cluster::FindLaunch(environment_);
    if (launch) daemon_.job_size = launch->size;
    if (const auto unknown = cluster::FindUnknownJob(environment_)) {
      daemon_.job_size = unknown->processes;
      daemon_.job_evidence = unknown->evidence;
    }
    if (!launch) return absl::OkStatus();
    daemon_.rank = launch->rank;
    const std::vector<cluster::WorkerSpec>& workers = found_.spec.workers;
    const auto workers_here = std::count_if(
        workers.begin(), workers.end(), [&](const cluster::WorkerSpec& worker) {
          return launch->on_one_host() ||
                 worker.address.host == own_address().host;
        });
    // Otherwise a process may be meant to hold several devices, and a local
    // rank does not say which.
    const int count = static_cast<int>(devices.size());
    if (workers_here == 1 && count == launch->local_size) {
      daemon_.device = devices[launch->local_rank];
    }
    // Other workers may have other devices, so only the group can tell its
    // size.
    return workers.size() == 1 ? daemon_.CheckSize(count) : absl::OkStatus();
  }

  absl::Status ForLauncher() {
    const cluster::Launch& launch = *found_.launch;
    MUSTER_ASSIGN_OR_RETURN(
        const cluster::Devices devices,
        FirstDevices(found_.spec.devices, launch.local_size));
    flags_ = {"--devices", devices.ToString()};
    variables_["MUSTER_TASK"] = "";
    daemon_.device = devices.NameOf(launch.local_rank);
    daemon_.rank = launch.rank;
    daemon_.job_size = launch.size;
    key_ =
        absl::StrCat(launch.size, " ", launch.local_size, " ", launch.host_key);
    // Unrelated jobs of one process may well have the same variables.
    if (launch.size == 1) absl::StrAppend(&key_, " ", getpid());
    terms_.may_start = !launch.enrolls || launch.enrollment.has_value();
    return launch.on_one_host() ? KeepToThisHost() : CheckProtection();
  }

  // The replicas come through the Unix socket, so nobody need know the token.
  absl::Status KeepToThisHost() {
    MUSTER_ASSIGN_OR_RETURN(
        const cluster::Credentials credentials,
        cluster::ReadOrMakeCredentials(environment_, found_.spec.security));
    for (const auto& [name, value] : credentials.ToVariables()) {
      variables_[name] = value;
    }
    cluster::Address listen = {"127.0.0.1",
                               found_.spec.workers[0].address.port};
    if (!environment_.Has("MUSTER_PORT")) {
      MUSTER_ASSIGN_OR_RETURN(port_, ReservedPort::Create());
      listen = port_.address;
    }
    flags_.insert(flags_.end(), {"--listen", listen.ToString()});
    return absl::OkStatus();
  }

  // The daemon would say the same, but only to those who are waiting by then.
  absl::Status CheckProtection() const {
    MUSTER_ASSIGN_OR_RETURN(
        const cluster::Security security,
        cluster::ChooseSecurity(environment_, found_.spec.security));
    MUSTER_ASSIGN_OR_RETURN(const cluster::Credentials credentials,
                            cluster::ReadCredentials(environment_, security));
    return cluster::CheckProtection(found_.spec.workers[0].address, credentials,
                                    security);
  }

  absl::StatusOr<Process> Start(int listener) const {
    std::vector<std::string> command = {FindDaemon(), "--quiet", "--lease-fd",
                                        "3"};
    command.insert(command.end(), flags_.begin(), flags_.end());
    return StartDaemon(
        {.command = std::move(command),
         .environment = variables_,
         .descriptors = {kDevNull, kDevNull, STDERR_FILENO, listener}});
  }

  const cluster::Environment& environment_;
  const cluster::Discovery found_;

  int self_ = 0;  // Its place among the workers, if they are listed.
  // Tells this worker from others of its cluster on this host.
  std::string key_;
  LeaseTerms terms_;
  // The daemon discovers the rest for itself.
  std::vector<std::string> flags_;
  cluster::Environment::Variables variables_ = environment_.changes();
  ReservedPort port_;
  HostDaemon daemon_;
};

}  // namespace

absl::Status HostDaemon::CheckSize(int size) const {
  if (size >= job_size) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      job_evidence.empty()
          ? absl::StrCat("The launcher started ", job_size, " processes")
          : job_evidence,
      ", but the cluster has devices for ", size,
      ". List more workers or devices, or list no workers and "
      "leave them to the launcher. If the group is meant to be "
      "smaller, start musterd and set MUSTER_ADDRESS."));
}

// Ranks go by host, which is not how every launcher deals them out.
void HostDaemon::WarnIfRenumbered(int group_rank, int size) const {
  if (!rank || *rank == group_rank || size != job_size) return;
  cluster::WriteToStderr(absl::StrCat(
      "muster: The launcher's rank ", *rank, " is rank ", group_rank,
      " of the group, whose ranks go host by host. Use the group's.\n"));
}

absl::StatusOr<std::optional<HostDaemon>> JoinHostDaemon(
    const cluster::Environment& environment, absl::Duration timeout) {
  MUSTER_ASSIGN_OR_RETURN(std::optional<cluster::Discovery> job,
                          FindJob(environment));
  if (!job.has_value()) return std::nullopt;
  MUSTER_ASSIGN_OR_RETURN(HostDaemon daemon,
                          Joiner(environment, *std::move(job)).Join(timeout));
  return daemon;
}

bool HasNoCluster(const cluster::Environment& environment) {
  if (environment.Has("MUSTER_CLUSTER")) return false;
  const absl::StatusOr<cluster::Discovery> found =
      cluster::Discover(environment);
  return found.ok() && (found->source == cluster::kDefaultSource ||
                        (found->launch && found->launch->on_one_host()));
}

absl::StatusOr<HostDaemon> JoinJobDaemon(cluster::Environment environment,
                                         const std::string& job,
                                         absl::Duration timeout) {
  environment.Set(cluster::kGivenVariables, ",");
  environment.Set("MUSTER_TASK", "");
  // Several jobs may be on this host.
  environment.Set("MUSTER_PORT", "");
  MUSTER_ASSIGN_OR_RETURN(cluster::Discovery found,
                          cluster::Discover(environment));
  return Joiner(environment, std::move(found)).JoinNamed(job, timeout);
}

absl::StatusOr<HostDaemon> JoinGivenJob(
    const cluster::Environment::Variables& variables, bool is_extra,
    absl::Duration timeout) {
  cluster::Environment environment = cluster::Environment::OfThisProcess();
  // It would make the variables pass for those of `muster run`.
  environment.Set("MUSTER_DAEMON_PID", "");
  std::string names = ",";
  for (const auto& [name, value] : variables) {
    environment.Set(name, value);
    absl::StrAppend(&names, name, ",");
  }
  environment.Set(cluster::kGivenVariables, names);
  MUSTER_ASSIGN_OR_RETURN(cluster::Discovery found,
                          cluster::Discover(environment));
  // The caller's token is for a job whose user has not chosen one.
  if (variables.contains("MUSTER_TOKEN") &&
      !found.spec.security.token_file.empty()) {
    environment.Set("MUSTER_TOKEN", "");
  }
  if (is_extra && !found.launch) {
    MUSTER_ASSIGN_OR_RETURN(
        const cluster::Security security,
        cluster::ChooseSecurity(environment, found.spec.security));
    environment.Override("MUSTER_TLS_DIR", security.tls_dir);
    environment.Override("MUSTER_TOKEN_FILE", security.token_file);
    environment.Set("MUSTER_CLUSTER", "");
    MUSTER_ASSIGN_OR_RETURN(found, cluster::Discover(environment));
  }
  if (found.source == cluster::kDefaultSource) {
    return absl::InvalidArgumentError(
        "The variables describe no job. It takes RANK, WORLD_SIZE, LOCAL_RANK "
        "and LOCAL_WORLD_SIZE.");
  }
  return Joiner(environment, std::move(found)).Join(timeout);
}

void WarnIfAlone(const cluster::Environment& environment, int size) {
  // Whoever ran `muster run` has chosen the group's size.
  if (size > 1 || environment.Has("MUSTER_DAEMON_PID")) return;
  const std::optional<cluster::JobSize> job = cluster::FindAnyJob(environment);
  if (!job) return;
  cluster::WriteToStderr(absl::StrCat(
      "muster: ", job->evidence, ", but it is in a group of one, since ",
      environment.Has("MUSTER_ADDRESS")
          ? "the cluster at MUSTER_ADDRESS has only one device.\n"
          : "the innermost launcher started only this process.\n"));
}

absl::StatusOr<std::string> LoneDevice(
    const cluster::Environment& environment) {
  MUSTER_ASSIGN_OR_RETURN(const cluster::Discovery found,
                          cluster::Discover(environment));
  return found.spec.devices.NameOf(0);
}

bool IsLaunched() {
  const cluster::Environment environment =
      cluster::Environment::OfThisProcess();
  const std::optional<cluster::Launch> launch =
      cluster::FindLaunch(environment);
  return environment.Has("MUSTER_DAEMON_PID") || (launch && launch->size > 1);
}

bool IsPartOfJob() {
  const cluster::Environment environment =
      cluster::Environment::OfThisProcess();
  if (environment.Has("MUSTER_ADDRESS")) return true;
  const auto job = FindJob(environment);
  return !job.ok() || job->has_value();
}

}  // namespace muster::client
