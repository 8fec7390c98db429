#include "client/cli/inquiry.h"

#include <algorithm>
#include <fstream>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/console.h"
#include "client/daemon_address.h"
#include "client/worker_status.h"
#include "cluster/discovery.h"
#include "proto/local_channel.h"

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

}  // namespace

absl::StatusOr<Inquiry> Inquiry::Create(const StatusFlags& flags) {
  const cluster::Environment environment = flags.ToEnvironment();
  const absl::StatusOr<cluster::Discovery> found =
      cluster::Discover(environment);
  Inquiry inquiry;
  inquiry.local_ = flags.local;
  inquiry.credentials_ = cluster::ReadCredentials(
      environment, found.ok() ? found->spec.security : cluster::Security());
  std::string address = flags.address;
  if (address.empty() && flags.cluster.empty()) {
    address = environment.Get("MUSTER_ADDRESS");
  }
  const bool lists = address.empty() && !flags.local;
  if (!found.ok() && (lists || !flags.cluster.empty())) return found.status();
  if (lists) inquiry.named_ = DaemonsOf(*found);
  if (address.empty()) return inquiry;
  if (const auto parsed = client::DaemonAddress::Parse(address); !parsed.ok()) {
    return BadFlag(flags.address.empty() ? "MUSTER_ADDRESS" : "--address",
                   parsed.status());
  }
  inquiry.named_ = {{.address = std::move(address)}};
  return inquiry;
}

std::vector<ClusterState> Inquiry::Ask(const v1::StatusRequest& request,
                                       absl::Duration timeout) {
  std::vector<Answer> found;
  if (named_.empty()) found = DaemonsOnThisHost();
  std::vector<Answer>& daemons = named_.empty() ? found : named_;
  AskEach(absl::MakeSpan(daemons), request, timeout);
  if (!local_) {
    const size_t asked = daemons.size();
    for (const ClusterState& cluster : MergeAnswers(daemons)) {
      for (const Answer& daemon : cluster.daemons) {
        if (daemon.status.status() == NotAsked()) daemons.push_back(daemon);
      }
    }
    AskEach(absl::MakeSpan(daemons).subspan(asked), request, timeout);
  }
  answered_ = std::any_of(daemons.begin(), daemons.end(),
                          [](const Answer& one) { return one.status.ok(); });
  return MergeAnswers(daemons);
}

void Inquiry::AskEach(absl::Span<Answer> daemons,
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
