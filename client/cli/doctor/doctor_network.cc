#include "client/cli/doctor/doctor_network.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <future>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/channel/worker_status.h"
#include "client/cli/doctor/doctor_links.h"
#include "client/cli/status/cluster_state.h"
#include "client/launch/daemons.h"
#include "cluster/host/address_search.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/base/text.h"

namespace muster::cli {
namespace {

constexpr absl::Duration kLookupTimeout = absl::Seconds(5);
constexpr absl::Duration kReplyTimeout = absl::Seconds(3);
// More than the largest packet of any network.
constexpr size_t kEchoBytes = 16 << 10;

// A daemon that the cluster should have.
struct Target {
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

std::vector<Target> ListTargets(const cluster::ClusterSpec& spec,
                                std::optional<int> self) {
  std::vector<Target> targets;
  for (int index = 0; index < std::ssize(spec.workers); ++index) {
    const auto& [task, address] = spec.workers[index];
    if (address.host.empty()) continue;
    targets.push_back({task.ToString(), address, index == self});
  }
  if (spec.resolver) targets.push_back({kResolverTask, *spec.resolver});
  return targets;
}

// All at once, and not for as long as a silent name server would have it.
void LookUp(std::vector<Target>& targets) {
  std::vector<cluster::AddressSearch> searches;
  searches.reserve(targets.size());
  for (const Target& target : targets) {
    searches.emplace_back(std::vector{target.address});
  }
  const absl::Time deadline = cluster::MonotonicNow() + kLookupTimeout;
  for (size_t i = 0; i < targets.size(); ++i) {
    const auto found = searches[i].Await(deadline - cluster::MonotonicNow());
    if (!found) {
      targets[i].ip = absl::UnavailableError(
          " does not resolve: the name server does not answer");
    } else if (!found->ok()) {
      targets[i].ip = found->status();
    } else {
      targets[i].ip = (*found)->host;
    }
  }
}

// Over TCP even on this host, since that is how peers come.
void Examine(std::vector<Target>& targets,
             const cluster::Credentials& credentials) {
  std::vector<Target*> asked;
  std::vector<std::string> addresses;
  for (Target& target : targets) {
    if (!target.ip.ok()) continue;
    asked.push_back(&target);
    addresses.push_back(
        cluster::Address{*target.ip, target.address.port}.ToString());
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
                const std::vector<Target>& targets, Findings& findings) {
  const auto is_loopback = [](const Target& target) {
    return target.ip.ok() && cluster::Address{*target.ip}.IsLoopback();
  };
  const bool all_here =
      std::all_of(targets.begin(), targets.end(), is_loopback);
  bool sound = true;
  for (const Target& target : targets) {
    const std::string& host = target.address.host;
    if (!target.ip.ok()) {
      sound = false;
      findings.Fail(
          "names",
          absl::StrCat(host, ", of ", target.task, ",",
                       absl::StripPrefix(target.ip.status().message(), host)),
          found.source == "Kubernetes"
              ? "MUSTER_SERVICE must name the pods' headless Service, which "
                "needs publishNotReadyAddresses: true."
              : "Check its spelling, add it to DNS or /etc/hosts, or use an IP "
                "address.");
    } else if (is_loopback(target) && !all_here && !target.is_here) {
      sound = false;
      findings.Warn("names",
                    absl::StrCat(host, ", of ", target.task, ", is ",
                                 *target.ip, " here, which is this host"),
                    "Unless it runs here, correct /etc/hosts.");
    }
  }
  if (sound) findings.Pass("names", "every host's name resolves");
}

// Of the daemon that belongs on this host, and does not answer.
void CheckOwnPort(const Target& target, Findings& findings) {
  const std::string port = absl::StrCat("port ", target.address.port);
  cluster::Address listen = target.address;
  if (!listen.IsLoopback()) listen.host = "0.0.0.0";
  if (const int error = client::TryToBind(listen); error == 0) {
    findings.Pass("port", absl::StrCat(port, " is free for ", target.task,
                                       ", which is not running"));
  } else if (error == EADDRINUSE) {
    findings.Fail(
        "port",
        absl::StrCat(port, " is in use, but ", target.Title(),
                     " does not answer: ", target.status.status().message()),
        "`ss -ltnp` shows what holds it. Stop that, or choose another port.");
  } else {
    findings.Fail("port",
                  absl::StrCat(target.task, " cannot listen on ", port, ": ",
                               std::strerror(error)),
                  "Choose another address, with a port above 1023.");
  }
}

void CheckSilent(const cluster::Discovery& found, const Target& target,
                 Findings& findings) {
  const absl::Status& error = target.status.status();
  if (absl::IsUnauthenticated(error) || target.loses_large_packets) return;
  if (target.is_here) return CheckOwnPort(target, findings);
  if (!target.ip.ok()) return;
  if (!absl::StrContains(error.message(), "Connection refused")) {
    findings.Fail(
        "daemon",
        absl::StrCat(target.Title(), " does not answer: ", error.message()),
        "Check that its host is up, that no firewall drops the port or large "
        "packets, and that what listens there is a musterd that is not "
        "frozen.");
  } else if (found.launch) {
    findings.Pass("daemon",
                  absl::StrCat(target.Title(),
                               " can be reached, and will start with the job"));
  } else {
    findings.Fail(
        "daemon", absl::StrCat(target.Title(), ": nothing listens there"),
        absl::StrCat("Start it on that host: musterd --task ", target.task));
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

// These faults are most often this host's, and then show with every daemon.
void CheckSharedFaults(const std::vector<Target>& targets, Findings& findings) {
  constexpr size_t kMostTitles = 4;
  std::map<std::string, std::vector<std::string>> refusing;  // By reason.
  std::vector<std::string> losing;
  for (const Target& target : targets) {
    if (target.loses_large_packets) losing.push_back(target.Title());
    if (absl::IsUnauthenticated(target.status.status())) {
      refusing[std::string(target.status.status().message())].push_back(
          target.Title());
    }
  }
  for (const auto& [reason, titles] : refusing) {
    findings.Fail(
        "security",
        absl::StrCat(collectives::JoinFirstFew(titles, kMostTitles), ": ",
                     reason),
        "Give every host the same token, and certificates of one authority.");
  }
  if (losing.empty()) return;
  findings.Fail("network",
                absl::StrCat("large packets are lost between this host and ",
                             collectives::JoinFirstFew(losing, kMostTitles),
                             ", so links stall though small packets pass"),
                "Give the hosts, and the switches and tunnels between them, "
                "one MTU.");
}

void CheckRunning(const cluster::Discovery& found, const Target& target,
                  Findings& findings) {
  const v1::WorkerStatus& status = *target.status;
  const bool knows_all = !found.launch || !found.launch->enrolls;
  if (status.cluster() != found.spec.name || status.task() != target.task ||
      (knows_all && !ListsSameWorkers(status, found.spec))) {
    findings.Fail("daemon",
                  absl::StrCat(target.Title(), " is ", status.task(),
                               " of another cluster, or of another list of "
                               "workers: \"",
                               status.cluster(), "\""),
                  "Restart it with the same cluster file as here.");
  } else if (status.version() != MUSTER_VERSION) {
    findings.Fail(
        "version",
        absl::StrCat(target.Title(), " runs muster ", status.version(),
                     ", and this is " MUSTER_VERSION),
        "Install one release on every host.");
  } else {
    findings.Pass(
        "daemon",
        absl::StrCat(target.Title(), " answers: muster ", status.version(),
                     " on ", status.host(), ", pid ", status.pid()));
  }
}

}  // namespace

void CheckNetwork(const cluster::Discovery& found, std::optional<int> self,
                  const std::optional<cluster::Credentials>& credentials,
                  Findings& findings) {
  std::vector<Target> targets = ListTargets(found.spec, self);
  LookUp(targets);
  CheckNames(found, targets, findings);
  if (!credentials) return;

  Examine(targets, *credentials);
  CheckSharedFaults(targets, findings);
  std::vector<Answer> answers;
  for (const Target& target : targets) {
    if (target.status.ok()) {
      CheckRunning(found, target, findings);
    } else {
      CheckSilent(found, target, findings);
    }
    answers.push_back({target.task, target.address.ToString(), target.status});
  }
  for (const ClusterState& cluster : MergeAnswers(answers)) {
    if (cluster.name == found.spec.name) CheckLinks(cluster, findings);
  }
}

}  // namespace muster::cli
