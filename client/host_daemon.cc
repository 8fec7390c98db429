#include "client/host_daemon.h"

#include <unistd.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/daemons.h"
#include "client/lease.h"
#include "cluster/credentials.h"
#include "cluster/discovery.h"
#include "cluster/stable_hash.h"
#include "proto/local_channel.h"

namespace muster::client {
namespace {

// Launchers that muster does not know set these too, perhaps within srun.
absl::Status CheckNoOtherJob(const cluster::Environment& environment,
                             const cluster::Discovery& found) {
  const bool is_default = found.source == cluster::kDefaultSource;
  if (!is_default && found.source != "Slurm") return absl::OkStatus();
  for (const char* name : {"WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    int size = 0;
    if (absl::SimpleAtoi(environment.Get(name), &size) &&
        size > (is_default ? 1 : found.launch->size)) {
      return absl::FailedPreconditionError(absl::StrCat(
          name, " says that this process is one of ", size,
          ", but MUSTER_ADDRESS names no daemon, and nothing says where the "
          "others are. Start the job with `muster run`, srun, Open MPI's "
          "mpirun "
          "or torchrun, or start musterd and set MUSTER_ADDRESS."));
    }
  }
  return absl::OkStatus();
}

// Nothing if the process is on its own.
absl::StatusOr<std::optional<cluster::Discovery>> FindJob(
    const cluster::Environment& environment) {
  absl::StatusOr<cluster::Discovery> found = cluster::Discover(environment);
  if (!found.ok()) return found.status();
  if (absl::Status status = CheckNoOtherJob(environment, *found);
      !status.ok()) {
    return status;
  }
  // A job of one task may well be a shell, whose programs are strangers.
  const bool alone = found->launch && found->launch->size == 1 &&
                     !environment.Has("MUSTER_CLUSTER") &&
                     !environment.Has("MUSTER_DEVICES");
  if (alone || found->source == cluster::kDefaultSource) return std::nullopt;
  return *std::move(found);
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

class Joiner {
 public:
  Joiner(const cluster::Environment& environment, cluster::Discovery found)
      : environment_(environment), found_(std::move(found)) {}

  absl::StatusOr<HostDaemon> Join(absl::Duration timeout) && {
    const absl::Status prepared = found_.launch ? ForLauncher() : ForTask();
    if (!prepared.ok()) return prepared;
    terms_.timeout = timeout;
    terms_.name = absl::StrCat(
        "@muster-job/", geteuid(), "/",
        absl::Hex(cluster::StableHash(absl::StrCat(
            found_.spec.Fingerprint(), environment_.host_name(), key_))));
    const absl::StatusOr<std::string> socket =
        TakeLease(terms_, [this](int listener) { return Start(listener); });
    if (!socket.ok()) return socket.status();
    // Anyone can take an abstract name, so another's daemon must show who it
    // is.
    daemon_.address = *socket == terms_.alternative ? key_ : "unix:" + *socket;
    return std::move(daemon_);
  }

 private:
  // Of a list of workers that somebody wrote, and may have started too.
  absl::Status ForTask() {
    const absl::StatusOr<int> self = found_.FindSelf(environment_);
    if (!self.ok()) return self.status();
    key_ = found_.spec.workers[*self].address.ToString();
    terms_.alternative = proto::DefaultSocketName(key_);
    return absl::OkStatus();
  }

  absl::Status ForLauncher() {
    const cluster::Launch& launch = *found_.launch;
    const absl::StatusOr<cluster::Devices> devices =
        FirstDevices(found_.spec.devices, launch.local_size);
    if (!devices.ok()) return devices.status();
    flags_ = {"--devices", devices->ToString()};
    variables_["MUSTER_TASK"] = "";
    daemon_.device = devices->NameOf(launch.local_rank);
    daemon_.rank = launch.rank;
    key_ =
        absl::StrCat(launch.size, " ", launch.local_size, " ", launch.host_key);
    terms_.may_start = !launch.enrolls || launch.enrollment.has_value();
    return launch.on_one_host() ? KeepToThisHost() : CheckProtection();
  }

  // The replicas come through the Unix socket, so nobody need know the token.
  absl::Status KeepToThisHost() {
    const absl::StatusOr<cluster::Credentials> credentials =
        cluster::ReadOrMakeCredentials(environment_, found_.spec.security);
    if (!credentials.ok()) return credentials.status();
    for (const auto& [name, value] : credentials->ToVariables()) {
      variables_[name] = value;
    }
    cluster::Address listen = {"127.0.0.1",
                               found_.spec.workers[0].address.port};
    if (!environment_.Has("MUSTER_PORT")) {
      absl::StatusOr<ReservedPort> port = ReservedPort::Create();
      if (!port.ok()) return port.status();
      port_ = *std::move(port);
      listen = port_.address;
    }
    flags_.insert(flags_.end(), {"--listen", listen.ToString()});
    return absl::OkStatus();
  }

  // The daemon would say the same, but only to those who are waiting by then.
  absl::Status CheckProtection() const {
    const absl::StatusOr<cluster::Security> security =
        cluster::ChooseSecurity(environment_, found_.spec.security);
    if (!security.ok()) return security.status();
    const absl::StatusOr<cluster::Credentials> credentials =
        cluster::ReadCredentials(environment_, *security);
    if (!credentials.ok()) return credentials.status();
    return cluster::CheckProtection(found_.spec.workers[0].address,
                                    *credentials, *security);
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

absl::StatusOr<std::optional<HostDaemon>> JoinHostDaemon(
    const cluster::Environment& environment, absl::Duration timeout) {
  absl::StatusOr<std::optional<cluster::Discovery>> job = FindJob(environment);
  if (!job.ok()) return job.status();
  if (!job->has_value()) return std::nullopt;
  absl::StatusOr<HostDaemon> daemon =
      Joiner(environment, **std::move(job)).Join(timeout);
  if (!daemon.ok()) return daemon.status();
  return *std::move(daemon);
}

bool IsPartOfJob() {
  const cluster::Environment environment =
      cluster::Environment::OfThisProcess();
  if (environment.Has("MUSTER_ADDRESS")) return true;
  const auto job = FindJob(environment);
  return !job.ok() || job->has_value();
}

}  // namespace muster::client
