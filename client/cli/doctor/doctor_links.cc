#include "client/cli/doctor/doctor_links.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/status/status_client.h"

namespace muster::cli {
namespace {

// Links are made again after a stall, so the daemons can only say that there
// was one. It fails the check while it is likely to be what the user looks for.
constexpr double kStallFailsSeconds = 600;
constexpr double kStallWarnsSeconds = 3600;
constexpr char kSeeLogs[] =
    "Unless they have only just started, see their logs, and run `muster "
    "doctor` on both hosts.";

std::string TitleOf(const Answer& daemon) {
  return absl::StrCat(daemon.task, " at ", daemon.address);
}

// What a worker says of its links to the one at `index`.
const v1::WorkerStatus::Peer* ViewOf(const Answer& worker, int index) {
  if (!worker.status.ok() || index >= worker.status->workers_size()) {
    return nullptr;
  }
  return &worker.status->workers(index);
}

// Returns whether the stall fails the check.
bool ReportStall(const Answer& one, const Answer& other,
                 const v1::WorkerStatus::Stall& stall, Findings& findings) {
  if (stall.seconds_ago() > kStallWarnsSeconds) return false;
  const bool fails =
      stall.in_this_epoch() && stall.seconds_ago() < kStallFailsSeconds;
  (findings.*(fails ? &Findings::Fail : &Findings::Warn))(
      "network",
      absl::StrFormat("the %s link between %s and %s stalled %.0f s ago, while "
                      "both were alive",
                      stall.control() ? "control" : "data", TitleOf(one),
                      TitleOf(other), stall.seconds_ago()),
      "Something between the two hosts drops that connection, or large "
      "packets. Check firewalls, NAT and the MTU.");
  return fails;
}

void CheckPair(const std::vector<Answer>& daemons, int first, int second,
               Findings& findings) {
  const Answer& one = daemons[first];
  const Answer& other = daemons[second];
  const auto views = {ViewOf(one, second), ViewOf(other, first)};
  for (const v1::WorkerStatus::Peer* view : views) {
    if (view == nullptr || !view->has_stall()) continue;
    if (ReportStall(one, other, view->stall(), findings)) return;
    break;
  }
  if (std::count(views.begin(), views.end(), nullptr) == 0 &&
      std::any_of(views.begin(), views.end(),
                  [](const auto* view) { return !view->connected(); })) {
    findings.Fail(
        "daemon",
        absl::StrCat(TitleOf(one), " has no link with ", TitleOf(other)),
        kSeeLogs);
  }
}

void CheckResolverLink(const Answer& worker, int index, const Answer& resolver,
                       Findings& findings) {
  if (!worker.status.ok() || !resolver.status.ok()) return;
  const v1::WorkerStatus::Peer* view = ViewOf(resolver, index);
  // Only a resolver that runs alone lists its own links.
  const bool unheard =
      resolver.task == kResolverTask && view != nullptr && !view->connected();
  if (unheard || !worker.status->resolver_connected()) {
    findings.Fail(
        "daemon",
        absl::StrCat(TitleOf(worker), " has no link with the resolver at ",
                     resolver.address),
        kSeeLogs);
  }
}

}  // namespace

void CheckLinks(const ClusterState& cluster, Findings& findings) {
  const std::vector<Answer>& daemons = cluster.daemons;
  if (cluster.name.empty() || daemons.empty()) return;
  const bool alone = daemons.back().task == kResolverTask;
  const int workers = static_cast<int>(daemons.size()) - (alone ? 1 : 0);
  for (int worker = 0; worker < workers; ++worker) {
    CheckResolverLink(daemons[worker], worker,
                      alone ? daemons.back() : daemons.front(), findings);
    for (int later = worker + 1; later < workers; ++later) {
      CheckPair(daemons, worker, later, findings);
    }
  }
}

void CheckRunningJobs(const cluster::ClusterFlags& flags, Findings& findings) {
  StatusFlags asking;
  static_cast<cluster::ClusterFlags&>(asking) = flags;
  absl::StatusOr<StatusClient> status_client = StatusClient::Create(asking);
  if (!status_client.ok()) {
    return findings.Fail("daemon", status_client.status().message(),
                         "Correct that, or unset it.");
  }
  for (const ClusterState& cluster : status_client->Ask({}, absl::Seconds(3))) {
    if (cluster.name.empty()) continue;
    for (const Answer& daemon : cluster.daemons) {
      if (daemon.status.ok()) continue;
      findings.Warn(
          "daemon",
          absl::StrCat(
              TitleOf(daemon), ", of the running job \"", cluster.name,
              "\", does not answer: ", daemon.status.status().message()),
          "Unless its part of the job is over, check that host and the "
          "network.");
    }
    CheckLinks(cluster, findings);
  }
}

}  // namespace muster::cli
