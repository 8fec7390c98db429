#include "client/cli/doctor_network.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <future>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "client/cli/cluster_state.h"
#include "client/cli/doctor_links.h"
#include "client/worker_status.h"
#include "cluster/address_search.h"
#include "cluster/stall_clock.h"
#include "proto/unique_fd.h"

namespace muster::cli {
namespace {

constexpr absl::Duration kLookupTimeout = absl::Seconds(5);
constexpr absl::Duration kReplyTimeout = absl::Seconds(3);
// More than the largest packet of any network.
constexpr size_t kEchoBytes = 16 << 10;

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
  bool loses_large_packets = false;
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
  std::vector<cluster::AddressSearch> searches;
  searches.reserve(patients.size());
  for (const Patient& patient : patients) {
    searches.emplace_back(std::vector{patient.address});
  }
  const absl::Time deadline = cluster::MonotonicNow() + kLookupTimeout;
  for (size_t i = 0; i < patients.size(); ++i) {
    const auto found = searches[i].Await(deadline - cluster::MonotonicNow());
    if (!found) {
      patients[i].ip = absl::UnavailableError(
          " does not resolve: the name server does not answer");
    } else if (!found->ok()) {
      patients[i].ip = found->status();
    } else {
      patients[i].ip = (*found)->host;
    }
  }
}

// Over TCP even on this host, since that is how peers come.
void Examine(std::vector<Patient>& patients,
             const cluster::Credentials& credentials) {
  std::vector<Patient*> asked;
  std::vector<std::string> addresses;
  for (Patient& patient : patients) {
    if (!patient.ip.ok()) continue;
    asked.push_back(&patient);
    addresses.push_back(
        cluster::Address{*patient.ip, patient.address.port}.ToString());
  }
  const auto echo = [&](size_t bytes) {
    v1::StatusRequest request;
    request.set_echo(std::string(bytes, 'x'));
    return client::GetWorkerStatus(addresses, kReplyTimeout, credentials,
                                   request);
  };
  auto small = std::async(std::launch::async, echo, 0);
  auto large = std::async(std::launch::async, echo, kEchoBytes);
  auto statuses =
      client::GetWorkerStatus(addresses, kReplyTimeout, credentials);
  const auto small_echoes = small.get();
  const auto large_echoes = large.get();
  for (size_t i = 0; i < asked.size(); ++i) {
    asked[i]->status = std::move(statuses[i]);
    asked[i]->loses_large_packets =
        small_echoes[i].ok() &&
        absl::IsDeadlineExceeded(large_echoes[i].status());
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
          absl::StrCat(host, ", of ", patient.task, ",",
                       absl::StripPrefix(patient.ip.status().message(), host)),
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
  if (absl::IsUnauthenticated(error) || patient.loses_large_packets) return;
  if (patient.is_here) return CheckOwnPort(patient, findings);
  if (!patient.ip.ok()) return;
  if (!absl::StrContains(error.message(), "Connection refused")) {
    findings.Fail(
        "daemon",
        absl::StrCat(patient.Title(), " does not answer: ", error.message()),
        "Check that its host is up, that no firewall drops the port or large "
        "packets, and that what listens there is a musterd that is not "
        "frozen.");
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

std::string ListTitles(std::vector<std::string> titles) {
  constexpr size_t kMostTitles = 4;
  if (const size_t count = titles.size(); count > kMostTitles) {
    titles.resize(kMostTitles);
    titles.push_back(absl::StrCat("and ", count - kMostTitles, " more"));
  }
  return absl::StrJoin(titles, ", ");
}

// These faults are most often this host's, and then show with every daemon.
void CheckSharedFaults(const std::vector<Patient>& patients,
                       Findings& findings) {
  std::map<std::string, std::vector<std::string>> refusing;  // By reason.
  std::vector<std::string> losing;
  for (const Patient& patient : patients) {
    if (patient.loses_large_packets) losing.push_back(patient.Title());
    if (absl::IsUnauthenticated(patient.status.status())) {
      refusing[std::string(patient.status.status().message())].push_back(
          patient.Title());
    }
  }
  for (const auto& [reason, titles] : refusing) {
    findings.Fail(
        "security", absl::StrCat(ListTitles(titles), ": ", reason),
        "Give every host the same token, and certificates of one authority.");
  }
  if (losing.empty()) return;
  findings.Fail("network",
                absl::StrCat("large packets are lost between this host and ",
                             ListTitles(losing),
                             ", so links stall though small packets pass"),
                "Give the hosts, and the switches and tunnels between them, "
                "one MTU.");
}

void CheckRunning(const cluster::Discovery& found, const Patient& patient,
                  Findings& findings) {
  const v1::WorkerStatus& status = *patient.status;
  const bool knows_all = !found.launch || !found.launch->enrolls;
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
  } else {
    findings.Pass(
        "daemon",
        absl::StrCat(patient.Title(), " answers: muster ", status.version(),
                     " on ", status.host(), ", pid ", status.pid()));
  }
}

}  // namespace

void CheckNetwork(const cluster::Discovery& found, std::optional<int> self,
                  const std::optional<cluster::Credentials>& credentials,
                  Findings& findings) {
  std::vector<Patient> patients = ListPatients(found.spec, self);
  LookUp(patients);
  CheckNames(found, patients, findings);
  if (!credentials) return;

  Examine(patients, *credentials);
  CheckSharedFaults(patients, findings);
  std::vector<Answer> answers;
  for (const Patient& patient : patients) {
    if (patient.status.ok()) {
      CheckRunning(found, patient, findings);
    } else {
      CheckSilent(found, patient, findings);
    }
    answers.push_back(
        {patient.task, patient.address.ToString(), patient.status});
  }
  for (const ClusterState& cluster : MergeAnswers(answers)) {
    if (cluster.name == found.spec.name) CheckLinks(cluster, findings);
  }
}

}  // namespace muster::cli
