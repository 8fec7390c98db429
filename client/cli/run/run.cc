// `muster run`: starts the daemons, learns the ranks, and hands over to the
// job.

#include <algorithm>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/console.h"
#include "client/cli/run/daemon_query.h"
#include "client/cli/run/job.h"
#include "client/cli/run/reaper.h"
#include "client/launch/daemons.h"
#include "client/os/process.h"
#include "client/os/timeout.h"
#include "cluster/discovery/discovery.h"
#include "cluster/discovery/job_size.h"
#include "cluster/security/credentials.h"
#include "cluster/spec/devices.h"
#include "cluster/spec/environment.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"

namespace muster::cli {
namespace {

// One list for all workers, or one for each, or none.
absl::StatusOr<std::vector<cluster::Devices>> ParseDeviceLists(
    const RunFlags& flags) {
  std::vector<cluster::Devices> lists;
  const std::string all = flags.devices.empty()
                              ? cluster::GetVariable("MUSTER_DEVICES")
                              : flags.devices;
  if (all.empty()) return lists;
  for (const absl::string_view text : absl::StrSplit(all, ';')) {
    MUSTER_ASSIGN_OR_RETURN(cluster::Devices devices,
                            cluster::Devices::Parse(text));
    lists.push_back(std::move(devices));
  }
  const int workers = flags.workers.value_or(1);
  if (lists.size() == 1 || std::ssize(lists) == workers) return lists;
  return absl::InvalidArgumentError(absl::StrCat(
      "there are ", lists.size(), " lists, and --workers is ", workers));
}

int RunLocalCluster(const RunFlags& flags,
                    const cluster::Environment& environment,
                    cluster::ClusterSpec spec,
                    std::vector<cluster::Devices> devices) {
  absl::StatusOr<cluster::Credentials> credentials =
      cluster::ReadOrMakeCredentials(environment, spec.security);
  if (!credentials.ok()) return Fail(credentials.status());
  if (const absl::Status etcd = cluster::ChooseEtcd(environment, spec);
      !etcd.ok())
    return Fail(etcd, kBadUsage);
  if (!devices.empty()) spec.devices = devices.front();
  const int workers = flags.workers.value_or(1);
  devices.resize(workers, spec.devices);
  const bool may_lose_workers = flags.keep_going || flags.max_restarts > 0;
  const absl::StatusOr<std::unique_ptr<client::Daemons>> daemons =
      client::Daemons::Start({.devices = std::move(devices),
                              .separate_resolver = may_lose_workers &&
                                                   workers > 1 &&
                                                   spec.etcd.empty(),
                              .spec = std::move(spec),
                              .credentials = *std::move(credentials)});
  if (!daemons.ok()) return Fail(daemons.status());

  Placement placement = {.world_size = (*daemons)->size(),
                         .master_port = cluster::GetVariable("MASTER_PORT")};
  if (placement.master_port.empty()) {
    // Released at once, since not every server sets SO_REUSEADDR.
    const auto port = client::ReservedPort::Create();
    if (!port.ok()) return Fail(port.status());
    placement.master_port = absl::StrCat(port->address.port);
  }
  return RunReplicas(flags, placement, **daemons);
}

// The same on every host, and below the ports that the system hands out.
int DeriveMasterPort(const cluster::ClusterSpec& spec) {
  int port = 20000 + static_cast<int>(spec.Fingerprint() % 10000);
  const auto has_port = [&port](const cluster::WorkerSpec& worker) {
    return worker.address.port == port;
  };
  while (std::any_of(spec.workers.begin(), spec.workers.end(), has_port) ||
         (spec.resolver.has_value() && spec.resolver->port == port)) {
    ++port;
  }
  return port;
}

std::string DescribeUnheard(const cluster::ClusterSpec& spec, int self,
                            const std::vector<int>& counts) {
  constexpr size_t kMostNames = 8;
  std::vector<std::string> names;
  for (size_t i = 0; i < counts.size(); ++i) {
    if (counts[i] != 0 || static_cast<int>(i) == self) continue;
    names.push_back(absl::StrCat(spec.workers[i].task.ToString(), " (",
                                 spec.workers[i].address.ToString(), ")"));
  }
  std::string text = collectives::JoinFirstFew(names, kMostNames);
  // All news of the others comes through the resolver.
  if (std::count(counts.begin(), counts.end(), 0) + 1 < std::ssize(counts))
    return text;
  if (spec.resolver.has_value()) {
    absl::StrAppend(&text, ", or the resolver (", spec.resolver->ToString(),
                    ")");
  }
  if (spec.elects_resolver())
    absl::StrAppend(&text, ", or ", spec.DescribeEtcd());
  return text;
}

// Ranks depend on every worker's devices, which only that worker knows.
absl::StatusOr<std::vector<int>> AwaitDeviceCounts(client::Daemons& daemons,
                                                   int self,
                                                   absl::Duration timeout) {
  const cluster::ClusterSpec& spec = daemons.spec();
  const absl::Time start = absl::Now();
  absl::Time next_notice = start + absl::Seconds(1);
  std::string awaited;
  while (!StopDeadline().has_value()) {
    if (const std::optional<int> exit = daemons.Poll(self)) {
      return absl::UnavailableError(
          absl::StrCat("The daemon of ", daemons.TaskOf(self), " ",
                       client::DescribeExit(*exit), "."));
    }
    absl::StatusOr<std::vector<int>> counts = DeviceCounts(daemons, self);
    if (counts.ok()) {
      (*counts)[self] = spec.devices.size();
      if (std::count(counts->begin(), counts->end(), 0) == 0) return counts;
      awaited = DescribeUnheard(spec, self, *counts);
    } else if (awaited.empty()) {
      // One slow answer is no reason to forget the others' names.
      awaited =
          absl::StrCat("this host's daemon (", counts.status().message(), ")");
    }
    const absl::Time now = absl::Now();
    if (now >= start + timeout) {
      return absl::DeadlineExceededError(
          absl::StrCat("Gave up after ", collectives::FormatSeconds(timeout),
                       " of waiting for ", awaited, "."));
    }
    if (now >= next_notice) {
      Say(absl::StrCat("Waiting for ", awaited, "."));
      next_notice = now + absl::Seconds(10);
    }
    absl::SleepFor(std::clamp((now - start) / 10, absl::Milliseconds(5),
                              absl::Milliseconds(100)));
  }
  return absl::CancelledError("Stopped while waiting for the other workers.");
}

// A job that ends at once would take the resolver with it before the other
// launchers have learned their ranks, and they would wait until their timeout.
void KeepResolverUntilHeard(const client::Daemons& daemons) {
  const absl::Time deadline = absl::Now() + daemons.spec().heartbeat_timeout;
  while (!StopDeadline().has_value() && absl::Now() < deadline &&
         !AllKnowDeviceCounts(daemons)) {
    absl::SleepFor(absl::Milliseconds(20));
  }
}

int RunOneWorker(const RunFlags& flags, const cluster::Environment& environment,
                 cluster::Discovery found,
                 const std::vector<cluster::Devices>& devices) {
  cluster::ClusterSpec& spec = found.spec;
  const absl::StatusOr<int> self = found.FindSelf(environment);
  if (!self.ok()) return Fail(self.status(), kBadUsage);
  const absl::StatusOr<absl::Duration> timeout = client::DefaultTimeout();
  if (!timeout.ok()) return Fail(timeout.status(), kBadUsage);
  if (!devices.empty()) spec.devices = devices.front();

  absl::StatusOr<cluster::Credentials> credentials =
      cluster::ReadCredentials(environment, spec.security);
  if (!credentials.ok()) return Fail(credentials.status());

  client::DaemonOptions options = {.spec = spec,
                                   .credentials = *std::move(credentials)};
  if (!flags.listen.empty()) options.flags = {"--listen", flags.listen};
  if (flags.cluster.security.insecure) options.flags.emplace_back("--insecure");
  const absl::StatusOr<std::unique_ptr<client::Daemons>> daemons =
      client::Daemons::StartOne(std::move(options), *self);
  if (!daemons.ok()) return Fail(daemons.status());

  const absl::StatusOr<std::vector<int>> counts =
      AwaitDeviceCounts(**daemons, *self, *timeout);
  if (!counts.ok()) return Fail(counts.status());
  Placement placement = {
      .first_rank =
          std::accumulate(counts->begin(), counts->begin() + *self, 0),
      .world_size = std::accumulate(counts->begin(), counts->end(), 0),
      .master_port = cluster::GetVariable("MASTER_PORT")};
  if (placement.master_port.empty()) {
    placement.master_port = absl::StrCat(DeriveMasterPort(spec));
  }
  const int exit_status = RunReplicas(flags, placement, **daemons);
  if ((*self == 0 && !spec.resolver.has_value()) || spec.elects_resolver())
    KeepResolverUntilHeard(**daemons);
  return exit_status;
}

int RunDiscovered(const RunFlags& flags,
                  const std::vector<cluster::Devices>& devices) {
  const cluster::Environment environment = flags.cluster.ToEnvironment();
  if (flags.workers) return RunLocalCluster(flags, environment, {}, devices);
  absl::StatusOr<cluster::Discovery> found = cluster::Discover(environment);
  if (!found.ok()) return Fail(found.status());
  // Within another `muster run`, the variables are that one's.
  if (!environment.Has("MUSTER_DAEMON_PID")) {
    const absl::Status alone = cluster::CheckNoUnknownJob(environment, *found);
    if (!alone.ok()) return Fail(alone, kBadUsage);
  }
  const std::optional<cluster::Launch>& launch = found->launch;
  if (launch && (launch->enrolls || launch->local_size > 1)) {
    Say(absl::StrCat(
        found->source, " has started ", launch->size,
        " processes already. Let it run the program itself, which then starts "
        "the daemons; or give --workers, for a cluster in each process."));
    return kBadUsage;
  }
  if (found->source != cluster::kDefaultSource &&
      !(launch && launch->size == 1)) {
    return RunOneWorker(flags, environment, *std::move(found), devices);
  }
  if (!flags.cluster.task.empty() || !flags.listen.empty()) {
    Say("--task and --listen need --cluster, or a cluster in the environment.");
    return kBadUsage;
  }
  return RunLocalCluster(flags, environment, std::move(found->spec), devices);
}

}  // namespace

int Run(const RunFlags& flags) {
  const absl::StatusOr<std::vector<cluster::Devices>> devices =
      ParseDeviceLists(flags);
  if (!devices.ok()) {
    return Fail(BadFlag(flags.devices.empty() ? "MUSTER_DEVICES" : "--devices",
                        devices.status()),
                kBadUsage);
  }
  return RunWithReaper([&] { return RunDiscovered(flags, *devices); });
}

}  // namespace muster::cli
