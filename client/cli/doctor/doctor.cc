// `muster doctor`: checks what a daemon on this host would need, and says how
// to mend what fails. doctor_network.cc has the checks that leave the host.

#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cli/base/commands.h"
#include "client/cli/doctor/doctor_etcd.h"
#include "client/cli/doctor/doctor_links.h"
#include "client/cli/doctor/doctor_network.h"
#include "client/cli/doctor/findings.h"
#include "client/cli/status/status_client.h"
#include "client/launch/daemons.h"
#include "cluster/discovery/discovery.h"
#include "cluster/discovery/job_size.h"
#include "cluster/host/interface.h"
#include "cluster/security/certificate.h"
#include "cluster/security/credentials.h"
#include "collectives/base/status_macros.h"
#include "collectives/cuda/cuda_library.h"
#include "collectives/nccl/nccl_library.h"

namespace muster::cli {
namespace {

constexpr absl::Duration kExpiryNotice = absl::Hours(14 * 24);
constexpr char kRenew[] = "Run `muster certs` again, and restart the daemons.";

std::optional<int> CheckTask(const cluster::Discovery& found,
                             const cluster::Environment& environment,
                             Findings& findings) {
  const std::string title =
      absl::StrCat("\"", found.spec.name, "\", from ", found.source);
  const bool named = environment.Has("MUSTER_TASK");
  const absl::StatusOr<int> self = found.FindSelf(environment);
  if (found.launch && !found.spec.task) {
    findings.Pass("cluster", title + "; this host will enroll with the first");
  } else if (self.ok()) {
    findings.Pass("cluster",
                  absl::StrCat(title, "; this is ",
                               found.spec.workers[*self].task.ToString()));
    return *self;
  } else if (environment.Get("MUSTER_TASK") == "resolver" &&
             found.spec.resolver) {
    findings.Pass("cluster", title + "; this is the resolver");
  } else {
    (findings.*(named ? &Findings::Fail : &Findings::Warn))(
        "cluster", absl::StrCat(title, "; ", self.status().message()),
        "If a worker is to run on this host, name it with --task or "
        "MUSTER_TASK.");
  }
  return std::nullopt;
}

absl::StatusOr<std::string> AskVersion(const std::string& program) {
  constexpr int kPatienceMilliseconds = 10'000;
  MUSTER_ASSIGN_OR_RETURN(client::Pipe pipe, client::Pipe::Create());
  MUSTER_ASSIGN_OR_RETURN(
      const client::Process process,
      client::Process::Start(
          {.command = {program, "--version"},
           .descriptors = {client::kDevNull, pipe.writer.get(),
                           STDERR_FILENO}}));
  pipe.writer = {};
  pollfd watched = {.fd = pipe.reader.get(), .events = POLLIN};
  std::array<char, 128> line = {};
  if (poll(&watched, 1, kPatienceMilliseconds) != 1 ||
      read(watched.fd, line.data(), line.size() - 1) <= 0) {
    return absl::UnavailableError(program + " does not say its version");
  }
  return std::string(absl::StripAsciiWhitespace(line.data()));
}

void CheckProgram(Findings& findings) {
  const std::string program = client::FindDaemon();
  const absl::StatusOr<std::string> version = AskVersion(program);
  if (version.ok() && *version == "musterd " MUSTER_VERSION) {
    return findings.Pass("version", absl::StrCat(program, " is ", *version));
  }
  findings.Fail("version",
                version.ok()
                    ? absl::StrCat(program, " is ", *version,
                                   ", but this is muster " MUSTER_VERSION)
                    : std::string(version.status().message()),
                "Install both from one release, or set MUSTER_DAEMON to the "
                "path of the right musterd.");
}

void CheckSecret(const std::string& path, Findings& findings) {
  struct stat file = {};
  if (stat(path.c_str(), &file) == 0 && S_ISREG(file.st_mode) &&
      (file.st_mode & S_IROTH) != 0) {
    findings.Warn("security", path + " is open to every user of this host",
                  "Run: chmod o-rw " + path);
  }
}

void CheckTls(const cluster::Tls& tls, Findings& findings) {
  const absl::Status serves = cluster::VerifyCertificate(
      tls.certificate, tls.authorities, cluster::TlsRole::kServer);
  // ReadCredentials has parsed it.
  const absl::Time expiry = *cluster::ExpiryOf(tls.certificate);
  const std::string text =
      absl::StrCat("mutual TLS, with ", tls.dir, ", until ",
                   absl::FormatTime("%F %T UTC", expiry, absl::UTCTimeZone()));
  if (!serves.ok()) {
    findings.Fail(
        "security",
        absl::StrCat("the certificate in ", tls.dir, " ", serves.message()),
        "Only a client can use it. `muster certs` makes one for both.");
  } else if (expiry - absl::Now() < kExpiryNotice) {
    findings.Warn("security", text + ", which is soon", kRenew);
  } else {
    findings.Pass("security", text);
  }
  CheckSecret(absl::StrCat(tls.dir, "/", cluster::kKeyFile), findings);
}

// Returns the credentials, or nothing if any daemon would refuse them.
std::optional<cluster::Credentials> CheckSecurity(
    const cluster::Discovery& found, const cluster::Environment& environment,
    Findings& findings) {
  const absl::StatusOr<cluster::Security> security =
      cluster::ChooseSecurity(environment, found.spec.security);
  const absl::StatusOr<cluster::Credentials> credentials =
      cluster::ReadCredentials(environment, found.spec.security);
  if (!credentials.ok()) {
    findings.Fail("security", credentials.status().message(),
                  "Mend or replace that. `muster certs` makes and renews "
                  "certificates.");
    return std::nullopt;
  }
  if (credentials->tls) CheckTls(*credentials->tls, findings);
  if (!credentials->token.empty()) {
    findings.Pass("security",
                  credentials->tls
                      ? "a token"
                      : "a token; without TLS, traffic is not encrypted");
    CheckSecret(security->token_file, findings);
  }
  if (!credentials->empty()) return *credentials;

  const cluster::Address& address = found.spec.workers[0].address;
  if (address.IsLoopback() || (found.launch && found.launch->on_one_host())) {
    findings.Pass("security", "nothing listens beyond loopback");
  } else if (security->insecure) {
    findings.Warn("security", "anyone who reaches a port can join the group",
                  "Unless the network is yours alone, use `muster certs`.");
  } else {
    findings.Fail(
        "security", "there is neither TLS nor a token",
        cluster::CheckProtection(address, *credentials, *security).message());
    return std::nullopt;
  }
  return *credentials;
}

void CheckInterface(const cluster::Environment& environment,
                    Findings& findings) {
  const std::string names = environment.Get("MUSTER_INTERFACE");
  if (names.empty()) return;
  const absl::StatusOr<std::string> ip = cluster::AddressOfInterface(names);
  if (ip.ok()) {
    return findings.Pass(
        "network",
        absl::StrCat("MUSTER_INTERFACE has peers reach this worker at ", *ip));
  }
  findings.Fail("network",
                absl::StrCat("MUSTER_INTERFACE: ", ip.status().message()),
                "Name an interface of this host, or unset it.");
}

void CheckGpus(const cluster::Devices& devices, Findings& findings) {
  const absl::StatusOr<const collectives::Cuda*> cuda = collectives::LoadCuda();
  if (!cuda.ok() && devices.gpus.empty()) {
    return findings.Pass(
        "gpus", absl::StrCat("none is needed. ", cuda.status().message()));
  }
  if (!cuda.ok()) {
    return findings.Fail(
        "gpus", cuda.status().message(),
        "Install what is missing, or give this worker CPU devices. In a "
        "container, pass the GPUs in.");
  }
  const int count = (*cuda)->count();
  if (!devices.gpus.empty() && devices.gpus.back() >= count) {
    findings.Fail("gpus",
                  absl::StrCat("gpu:", devices.gpus.back(),
                               " is asked for, but CUDA sees only ", count),
                  "GPUs count from 0, within CUDA_VISIBLE_DEVICES.");
  } else {
    findings.Pass("gpus", absl::StrCat("CUDA sees ", count));
  }
  const absl::StatusOr<const collectives::Nccl*> nccl = collectives::LoadNccl();
  if (nccl.ok()) {
    const int version = (*nccl)->version();
    findings.Pass(
        "gpus", absl::StrCat("NCCL ", version / 10000, ".", version / 100 % 100,
                             ".", version % 100));
  } else if (!devices.gpus.empty()) {
    findings.Warn("gpus", nccl.status().message(),
                  "Until NCCL is installed, tensors go through host memory.");
  }
}

}  // namespace

int Doctor(const cluster::ClusterFlags& flags) {
  SilenceGrpcLog();
  Findings findings;
  const cluster::Environment environment = flags.ToEnvironment();
  const absl::StatusOr<cluster::Discovery> found =
      cluster::Discover(environment);
  if (!found.ok()) {
    findings.Fail("cluster", found.status().message(),
                  "The other checks need a cluster, so mend this first.");
    return findings.Finish();
  }
  if (!environment.Has("MUSTER_ADDRESS")) {
    const absl::Status alone = cluster::CheckNoUnknownJob(environment, *found);
    if (!alone.ok()) {
      findings.Fail("job", alone.message(), "Until then, no replica connects.");
    }
  }
  const std::optional<int> self = CheckTask(*found, environment, findings);
  CheckProgram(findings);
  const std::optional<cluster::Credentials> credentials =
      CheckSecurity(*found, environment, findings);
  CheckInterface(environment, findings);
  CheckNetwork(*found, self, credentials, findings);
  if (credentials) CheckEtcd(found->spec, environment, *credentials, findings);
  if (found->launch || found->source == cluster::kDefaultSource) {
    CheckRunningJobs(flags, findings);
  }
  CheckGpus(found->spec.devices, findings);
  return findings.Finish();
}

}  // namespace muster::cli
