#include "client/cli/status/status_client.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <future>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/channel/daemon_address.h"
#include "client/channel/worker_status.h"
#include "client/cli/base/console.h"
#include "cluster/discovery/discovery.h"
#include "proto/shm/local_channel.h"

namespace muster::cli {
namespace {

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
    if (client::NearestWayTo(address) != address) {
      daemons.push_back({.address = address});
    }
  }
  return daemons;
}

// A launcher's daemons are wherever the job that they serve is, and this
// process is no part of it.
std::vector<Answer> DaemonsOf(const cluster::Discovery& found) {
  std::vector<Answer> daemons;
  if (found.launch || found.source == cluster::kDefaultSource) return daemons;
  for (const auto& [task, address] : found.spec.workers) {
    daemons.push_back({task.ToString(), address.ToString()});
  }
  if (found.spec.resolver.has_value()) {
    daemons.push_back({kResolverTask, found.spec.resolver->ToString()});
  }
  return daemons;
}

// gRPC's own words for the two common cases say little about the daemon.
absl::Status Explain(const absl::Status& error, absl::Duration timeout) {
  if (absl::IsDeadlineExceeded(error)) {
    return absl::DeadlineExceededError(
        absl::StrCat("no reply within ", absl::FormatDuration(timeout),
                     "; it is frozen, cut off or overloaded"));
  }
  if (absl::StrContains(error.message(), "Connection refused")) {
    return absl::UnavailableError(
        "nothing listens there; it has ended or not started");
  }
  return error;
}

bool AnyAnswered(const std::vector<Answer>& daemons) {
  return std::any_of(daemons.begin(), daemons.end(),
                     [](const Answer& one) { return one.status.ok(); });
}

// The Unix socket of a worker of the cluster that has answered there, or "".
std::string FindRelay(const ClusterState& cluster,
                      const std::vector<Answer>& asked) {
  for (const Answer& worker : cluster.daemons) {
    if (!worker.status.ok() || worker.task == kResolverTask) continue;
    for (const Answer& one : asked) {
      if (!one.status.ok() ||
          one.status->incarnation() != worker.status->incarnation()) {
        continue;
      }
      std::string way = client::NearestWayTo(one.address);
      if (absl::StartsWith(way, "unix:")) return way;
    }
  }
  return "";
}

void AskBatchThrough(const std::string& relay, absl::Span<Answer> daemons,
                     v1::StatusRequest request, absl::Duration timeout) {
  for (const Answer& daemon : daemons) request.add_relay_to(daemon.task);
  request.set_relay_timeout_ms(absl::ToInt64Milliseconds(timeout));
  const absl::StatusOr<v1::WorkerStatus> reply =
      client::GetWorkerStatus({relay}, 2 * timeout, {}, request).front();
  for (int i = 0; i < std::ssize(daemons); ++i) {
    if (!reply.ok() || i >= reply->relayed_size()) {
      daemons[i].status = absl::UnavailableError(absl::StrCat(
          "this host's daemon did not ask it: ",
          reply.ok() ? "it is of an older release" : reply.status().message()));
    } else if (const auto& said = reply->relayed(i); said.code() == 0) {
      daemons[i].status = said.status();
    } else {
      daemons[i].status = Explain(
          {static_cast<absl::StatusCode>(said.code()), said.error()}, timeout);
    }
  }
}

// A batch's answers must fit in one message.
void AskThrough(const std::string& relay, absl::Span<Answer> daemons,
                const v1::StatusRequest& request, absl::Duration timeout) {
  constexpr size_t kBatch = 32;
  std::vector<std::future<void>> batches;
  for (size_t first = 0; first < daemons.size(); first += kBatch) {
    batches.push_back(std::async(std::launch::async, AskBatchThrough, relay,
                                 daemons.subspan(first, kBatch), request,
                                 timeout));
  }
}

}  // namespace

void SilenceGrpcLog() { setenv("GRPC_VERBOSITY", "NONE", /*replace=*/0); }

absl::StatusOr<StatusClient> StatusClient::Create(const StatusFlags& flags) {
  SilenceGrpcLog();
  const cluster::Environment environment = flags.ToEnvironment();
  const absl::StatusOr<cluster::Discovery> found =
      cluster::Discover(environment);
  StatusClient status_client;
  status_client.local_ = flags.local;
  status_client.credentials_ = cluster::ReadCredentials(
      environment, found.ok() ? found->spec.security : cluster::Security());
  std::string address = flags.address;
  if (address.empty() && flags.cluster.empty()) {
    address = environment.Get("MUSTER_ADDRESS");
  }
  const bool lists = address.empty() && !flags.local;
  if (!found.ok() && (lists || !flags.cluster.empty())) return found.status();
  if (lists) status_client.named_ = DaemonsOf(*found);
  if (address.empty()) return status_client;
  if (const auto parsed = client::DaemonAddress::Parse(address); !parsed.ok()) {
    return BadFlag(flags.address.empty() ? "MUSTER_ADDRESS" : "--address",
                   parsed.status());
  }
  status_client.named_ = {{.address = std::move(address)}};
  return status_client;
}

std::vector<ClusterState> StatusClient::Ask(const v1::StatusRequest& request,
                                            absl::Duration timeout) {
  std::vector<Answer> daemons = named_.empty() ? DaemonsOnThisHost() : named_;
  AskEach(absl::MakeSpan(daemons), request, timeout);
  if (!named_.empty() && !AnyAnswered(daemons)) {
    for (const auto& [address, task] : learnt_) {
      daemons.push_back({task, address});
    }
    AskEach(absl::MakeSpan(daemons).subspan(named_.size()), request, timeout);
  }
  if (!local_) AskOthers(daemons, request, timeout);
  answered_ = AnyAnswered(daemons);
  return MergeAnswers(daemons);
}

void StatusClient::AskOthers(std::vector<Answer>& daemons,
                             const v1::StatusRequest& request,
                             absl::Duration timeout) {
  std::vector<Answer> direct;
  for (const ClusterState& cluster : MergeAnswers(daemons)) {
    const std::string relay = FindRelay(cluster, daemons);
    std::vector<Answer> relayed;
    for (const Answer& daemon : cluster.daemons) {
      if (daemon.status.ok()) continue;
      const absl::Status& error = daemon.status.status();
      const bool unasked = error == NotAsked();
      if (unasked) learnt_[daemon.address] = daemon.task;
      if (!relay.empty() && (unasked || absl::IsUnauthenticated(error) ||
                             error == credentials_.status())) {
        relayed.push_back(daemon);
      } else if (unasked) {
        direct.push_back(daemon);
      }
    }
    AskThrough(relay, absl::MakeSpan(relayed), request, timeout);
    daemons.insert(daemons.end(), relayed.begin(), relayed.end());
  }
  AskEach(absl::MakeSpan(direct), request, timeout);
  daemons.insert(daemons.end(), direct.begin(), direct.end());
}

void StatusClient::AskEach(absl::Span<Answer> daemons,
                           const v1::StatusRequest& request,
                           absl::Duration timeout) const {
  std::vector<Answer*> asked;
  std::vector<std::string> addresses;
  for (Answer& daemon : daemons) {
    std::string way = client::NearestWayTo(daemon.address);
    if (credentials_.ok() || absl::StartsWith(way, "unix:")) {
      asked.push_back(&daemon);
      addresses.push_back(std::move(way));
    } else {
      daemon.status = credentials_.status();
    }
  }
  std::vector<absl::StatusOr<v1::WorkerStatus>> statuses =
      client::GetWorkerStatus(addresses, timeout,
                              credentials_.value_or(cluster::Credentials()),
                              request);
  for (size_t i = 0; i < asked.size(); ++i) {
    if (!statuses[i].ok()) statuses[i] = Explain(statuses[i].status(), timeout);
    asked[i]->status = std::move(statuses[i]);
  }
}

}  // namespace muster::cli
