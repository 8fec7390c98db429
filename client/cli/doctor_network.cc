#include "client/cli/doctor_network.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cli/cluster_state.h"
#include "client/worker_status.h"
#include "cluster/stall_clock.h"
#include "proto/unique_fd.h"

namespace muster::cli {
namespace {

constexpr absl::Duration kLookupTimeout = absl::Seconds(5);
constexpr absl::Duration kReplyTimeout = absl::Seconds(3);

// A daemon that the cluster should have.
struct Patient {
  std::string Title() const {
    return absl::StrCat(task, " at ", address.ToString());
  }

  std::string task;
  cluster::Address address;
  bool is_here = false;
  absl::StatusOr<std::string> ip = NotAsked();
  absl::StatusOr<v1::WorkerStatus> status = NotAsked();
};

std::vector<Patient> ListPatients(const cluster::ClusterSpec& spec,
                                  std::optional<int> self) {
  std::vector<Patient> patients;
  for (int index = 0; index < std::ssize(spec.workers); ++index) {
    const auto& [task, address] = spec.workers[index];
    if (address.host.empty()) continue;
    patients.push_back({task.ToString(), address, index == self});
  }
  if (spec.resolver) patients.push_back({kResolverTask, *spec.resolver});
  return patients;
}

// All at once, and not for as long as a silent name server would have it.
void LookUp(std::vector<Patient>& patients) {
  struct Lookups {
    addrinfo hints = {.ai_socktype = SOCK_STREAM};
    std::vector<std::string> hosts;
    std::vector<gaicb> requests;
  };
  // Never destroyed: a lookup that has not ended will still write to it.
  static Lookups& lookups = *new Lookups;
  lookups.hosts.resize(patients.size());
  lookups.requests.resize(patients.size());
  for (size_t i = 0; i < patients.size(); ++i) {
    lookups.hosts[i] = patients[i].address.host;
    gaicb* request = &lookups.requests[i];
    request->ar_name = lookups.hosts[i].c_str();
    request->ar_request = &lookups.hints;
    getaddrinfo_a(GAI_NOWAIT, &request, 1, nullptr);
  }
  const absl::Time deadline = cluster::MonotonicNow() + kLookupTimeout;
  for (size_t i = 0; i < patients.size(); ++i) {
    gaicb& request = lookups.requests[i];
    while (gai_error(&request) == EAI_INPROGRESS &&
           cluster::MonotonicNow() < deadline) {
      absl::SleepFor(absl::Milliseconds(1));
    }
    std::array<char, NI_MAXHOST> ip = {};
    int error = gai_error(&request);
    if (error == 0) {
      const addrinfo* first = request.ar_result;
      error = first == nullptr
                  ? EAI_AGAIN
                  : getnameinfo(first->ai_addr, first->ai_addrlen, ip.data(),
                                ip.size(), nullptr, 0, NI_NUMERICHOST);
    }
    patients[i].ip = ip.data();
    if (error == 0) continue;
    patients[i].ip = absl::NotFoundError(error == EAI_INPROGRESS
                                             ? "the name server does not answer"
                                             : gai_strerror(error));
  }
}

void CheckNames(const cluster::Discovery& found,
                const std::vector<Patient>& patients, Findings& findings) {
  const auto is_loopback = [](const Patient& patient) {
    return patient.ip.ok() && cluster::Address{*patient.ip}.IsLoopback();
  };
  const bool all_here =
      std::all_of(patients.begin(), patients.end(), is_loopback);
  bool sound = true;
  for (const Patient& patient : patients) {
    const std::string& host = patient.address.host;
    if (!patient.ip.ok()) {
      sound = false;
      findings.Fail(
          "names",
          absl::StrCat(host, ", of ", patient.task,
                       ", does not resolve: ", patient.ip.status().message()),
          found.source == "Kubernetes"
              ? "MUSTER_SERVICE must name the pods' headless Service, which "
                "needs publishNotReadyAddresses: true."
              : "Check its spelling, add it to DNS or /etc/hosts, or use an IP "
                "address.");
    } else if (is_loopback(patient) && !all_here && !patient.is_here) {
      sound = false;
      findings.Warn("names",
                    absl::StrCat(host, ", of ", patient.task, ", is ",
                                 *patient.ip, " here, which is this host"),
                    "Unless it runs here, correct /etc/hosts.");
    }
  }
  if (sound) findings.Pass("names", "every host's name resolves");
}

// Returns 0 or an errno.
int TryToListen(const cluster::Address& address) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(address.IsLoopback() ? address.host.c_str() : "0.0.0.0",
                  absl::StrCat(address.port).c_str(), &hints, &found) != 0) {
    return EADDRNOTAVAIL;
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found,
                                                             freeaddrinfo);
  const proto::UniqueFd fd(socket(found->ai_family, SOCK_STREAM, 0));
  const int on = 1;
  setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  return bind(fd.get(), found->ai_addr, found->ai_addrlen) == 0 ? 0 : errno;
}

// Of the daemon that belongs on this host, and does not answer.
void CheckOwnPort(const Patient& patient, Findings& findings) {
  const std::string port = absl::StrCat("port ", patient.address.port);
  if (const int error = TryToListen(patient.address); error == 0) {
    findings.Pass("port", absl::StrCat(port, " is free for ", patient.task,
                                       ", which is not running"));
  } else if (error == EADDRINUSE) {
    findings.Fail(
        "port",
        absl::StrCat(port, " is in use, but ", patient.Title(),
                     " does not answer: ", patient.status.status().message()),
        "`ss -ltnp` shows what holds it. Stop that, or choose another port.");
  } else {
    findings.Fail("port",
                  absl::StrCat(patient.task, " cannot listen on ", port, ": ",
                               std::strerror(error)),
                  "Choose another address, with a port above 1023.");
  }
}

void CheckSilent(const cluster::Discovery& found, const Patient& patient,
                 Findings& findings) {
  const absl::Status& error = patient.status.status();
  if (absl::IsUnauthenticated(error)) {
    return findings.Fail(
        "security", absl::StrCat(patient.Title(), ": ", error.message()),
        "Give every host the same token, and certificates of one authority.");
  }
  if (patient.is_here) return CheckOwnPort(patient, findings);
  if (!patient.ip.ok()) return;
  if (!absl::StrContains(error.message(), "Connection refused")) {
    findings.Fail(
        "daemon",
        absl::StrCat(patient.Title(), " does not answer: ", error.message()),
        "Check that its host is up, that no firewall drops the port, and that "
        "what listens there is a musterd that is not frozen.");
  } else if (found.launch) {
    findings.Pass("daemon",
                  absl::StrCat(patient.Title(),
                               " can be reached, and will start with the job"));
  } else {
    findings.Fail(
        "daemon", absl::StrCat(patient.Title(), ": nothing listens there"),
        absl::StrCat("Start it on that host: musterd --task ", patient.task));
  }
}

bool ListsSameWorkers(const v1::WorkerStatus& status,
                      const cluster::ClusterSpec& spec) {
  return std::equal(status.workers().begin(), status.workers().end(),
                    spec.workers.begin(), spec.workers.end(),
                    [](const auto& theirs, const cluster::WorkerSpec& ours) {
                      return theirs.task() == ours.task.ToString() &&
                             theirs.address() == ours.address.ToString();
                    });
}

// A daemon that runs, and that `status` has no link with.
const Patient* FindUnlinked(const v1::WorkerStatus& status,
                            const std::vector<Patient>& patients) {
  const int workers = std::min<int>(status.workers_size(), patients.size());
  for (int index = 0; index < workers; ++index) {
    if (patients[index].status.ok() && !status.workers(index).connected()) {
      return &patients[index];
    }
  }
  return nullptr;
}

void CheckRunning(const cluster::Discovery& found, const Patient& patient,
                  const std::vector<Patient>& patients, Findings& findings) {
  const v1::WorkerStatus& status = *patient.status;
  const bool knows_all = !found.launch || !found.launch->enrolls;
  const Patient* unlinked =
      patient.task == kResolverTask ? nullptr : FindUnlinked(status, patients);
  if (status.cluster() != found.spec.name || status.task() != patient.task ||
      (knows_all && !ListsSameWorkers(status, found.spec))) {
    findings.Fail("daemon",
                  absl::StrCat(patient.Title(), " is ", status.task(),
                               " of another cluster, or of another list of "
                               "workers: \"",
                               status.cluster(), "\""),
                  "Restart it with the same cluster file as here.");
  } else if (status.version() != MUSTER_VERSION) {
    findings.Fail(
        "version",
        absl::StrCat(patient.Title(), " runs muster ", status.version(),
                     ", and this is " MUSTER_VERSION),
        "Install one release on every host.");
  } else if (unlinked != nullptr) {
    findings.Fail(
        "daemon",
        absl::StrCat(patient.Title(), " has no link with ", unlinked->Title()),
        "Unless they have only just started, see their logs, and run `muster "
        "doctor` on both hosts.");
  } else {
    findings.Pass(
        "daemon",
        absl::StrCat(patient.Title(), " answers: muster ", status.version(),
                     " on ", status.host(), ", pid ", status.pid()));
  }
}

}  // namespace

void CheckNetwork(const cluster::Discovery& found, std::optional<int> self,
                  const cluster::Credentials& credentials, Findings& findings) {
  std::vector<Patient> patients = ListPatients(found.spec, self);
  LookUp(patients);
  CheckNames(found, patients, findings);

  // Over TCP even on this host, since that is how peers come.
  std::vector<std::string> addresses;
  for (const Patient& patient : patients) {
    if (patient.ip.ok()) addresses.push_back(patient.address.ToString());
  }
  auto statuses =
      client::GetWorkerStatus(addresses, kReplyTimeout, credentials);
  auto next = statuses.begin();
  for (Patient& patient : patients) {
    if (patient.ip.ok()) patient.status = std::move(*next++);
  }
  for (const Patient& patient : patients) {
    if (patient.status.ok()) {
      CheckRunning(found, patient, patients, findings);
    } else {
      CheckSilent(found, patient, findings);
    }
  }
}

}  // namespace muster::cli
