// `muster status`: finds the daemons, asks them, and prints what they say.

#include "absl/status/status.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cli/cluster_state.h"
#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/status_report.h"
#include "client/daemon_address.h"
#include "client/environment.h"
#include "client/worker_status.h"
#include "cluster/cluster_file.h"
#include "proto/local_channel.h"

namespace muster::cli {
namespace {

constexpr absl::Duration kTimeout = absl::Seconds(1);
constexpr absl::Duration kWatchPeriod = absl::Seconds(1);

// An abstract socket has no owner but its listener.
bool BelongsToThisUser(const std::string& socket_name) {
  const proto::UniqueFd socket = proto::ConnectTo(socket_name);
  ucred peer = {};
  socklen_t size = sizeof(peer);
  return socket.valid() &&
         getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

std::vector<Answer> DaemonsOnThisHost() {
  const std::string before_address = " " + proto::DefaultSocketName("");
  std::set<std::string> addresses;
  std::ifstream sockets("/proc/net/unix");
  for (std::string line; std::getline(sockets, line);) {
    if (const size_t at = line.find(before_address); at != std::string::npos) {
      addresses.insert(line.substr(at + before_address.size()));
    }
  }
  std::vector<Answer> daemons;
  for (const std::string& address : addresses) {
    if (BelongsToThisUser(proto::DefaultSocketName(address))) {
      daemons.push_back({.address = address});
    }
  }
  return daemons;
}

// Empty if nothing names a daemon.
absl::StatusOr<std::vector<Answer>> NamedDaemons(const StatusFlags& flags) {
  std::vector<Answer> daemons;
  if (flags.cluster.empty()) {
    std::string address = flags.address;
    if (address.empty())
      address = client::EnvironmentVariable("MUSTER_ADDRESS");
    if (address.empty()) return daemons;
    if (const auto parsed = client::DaemonAddress::Parse(address);
        !parsed.ok()) {
      return BadFlag(flags.address.empty() ? "MUSTER_ADDRESS" : "--address",
                     parsed.status());
    }
    daemons.push_back({.address = std::move(address)});
    return daemons;
  }
  const absl::StatusOr<cluster::ClusterSpec> spec =
      cluster::ReadClusterFile(flags.cluster);
  if (!spec.ok()) return spec.status();
  for (const auto& [task, address] : spec->workers) {
    daemons.push_back({task.ToString(), address.ToString()});
  }
  if (spec->resolver.has_value()) {
    daemons.push_back({kResolverTask, spec->resolver->ToString()});
  }
  return daemons;
}

// gRPC's own words for the two common cases say little about the daemon.
absl::Status Explain(const absl::Status& error) {
  if (absl::IsDeadlineExceeded(error)) {
    return absl::DeadlineExceededError(
        absl::StrCat("no reply within ", absl::FormatDuration(kTimeout),
                     "; it is frozen, cut off or overloaded"));
  }
  if (absl::StrContains(error.message(), "Connection refused")) {
    return absl::UnavailableError(
        "nothing listens there; it has ended or not started");
  }
  return error;
}

void Ask(absl::Span<Answer> daemons) {
  std::vector<std::string> addresses;
  addresses.reserve(daemons.size());
  for (const Answer& daemon : daemons) addresses.push_back(daemon.address);
  std::vector<absl::StatusOr<v1::WorkerStatus>> statuses =
      client::GetWorkerStatus(addresses, kTimeout);
  for (size_t i = 0; i < daemons.size(); ++i) {
    if (!statuses[i].ok()) statuses[i] = Explain(statuses[i].status());
    daemons[i].status = std::move(statuses[i]);
  }
}

// Asks `daemons`, and then adds and asks the others that their answers name.
std::vector<ClusterState> Survey(std::vector<Answer>& daemons) {
  Ask(absl::MakeSpan(daemons));
  const size_t asked = daemons.size();
  for (const ClusterState& cluster : MergeAnswers(daemons)) {
    for (const Answer& daemon : cluster.daemons) {
      if (daemon.status.status() == NotAsked()) daemons.push_back(daemon);
    }
  }
  Ask(absl::MakeSpan(daemons).subspan(asked));
  return MergeAnswers(daemons);
}

constexpr char kNoDaemons[] =
    "No daemon of yours runs on this host. Name one elsewhere with --cluster "
    "FILE, --address HOST:PORT or MUSTER_ADDRESS.";

int ShowOnce(std::vector<Answer> daemons, bool json) {
  if (daemons.empty()) daemons = DaemonsOnThisHost();
  if (daemons.empty()) return Fail(absl::NotFoundError(kNoDaemons));
  const std::vector<ClusterState> clusters = Survey(daemons);
  const absl::Status printed =
      Print(json ? FormatStatusJson(clusters) : FormatStatusText(clusters));
  if (!printed.ok()) return Fail(printed);
  const auto answered = [](const Answer& daemon) { return daemon.status.ok(); };
  return std::any_of(daemons.begin(), daemons.end(), answered) ? 0 : kFailure;
}

// `named` grows by the daemons that it leads to, so the first may be lost.
int Watch(std::vector<Answer> named, bool json) {
  const bool redraw = isatty(STDOUT_FILENO) == 1;
  while (true) {
    const absl::Time start = absl::Now();
    std::vector<Answer> found;
    if (named.empty()) found = DaemonsOnThisHost();
    const std::vector<ClusterState> clusters =
        Survey(named.empty() ? found : named);
    const absl::Status printed = Print(
        json ? FormatStatusJson(clusters)
             : absl::StrCat(
                   redraw ? "\x1b[H\x1b[J" : "",
                   absl::FormatTime("%F %T\n", start, absl::LocalTimeZone()),
                   clusters.empty() ? kNoDaemons : FormatStatusText(clusters),
                   "\n"));
    if (!printed.ok()) return Fail(printed);
    absl::SleepFor(start + kWatchPeriod - absl::Now());
  }
}

}  // namespace

int ShowStatus(const StatusFlags& flags) {
  const absl::StatusOr<std::vector<Answer>> named = NamedDaemons(flags);
  if (!named.ok()) {
    return Fail(named.status(), flags.cluster.empty() ? kBadUsage : kFailure);
  }
  return flags.watch ? Watch(*named, flags.json) : ShowOnce(*named, flags.json);
}

}  // namespace muster::cli
