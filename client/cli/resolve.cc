// `muster resolve`: prints the cluster that discovery finds, and its source.

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/console.h"
#include "cluster/discovery/discovery.h"
#include "cluster/discovery/job_size.h"
#include "collectives/base/text.h"

namespace muster::cli {
namespace {

using Json = nlohmann::ordered_json;

// Nothing for a process outside the group, or one that nothing places.
absl::StatusOr<std::optional<int>> FindPlace(
    const cluster::Discovery& found, const cluster::Environment& environment) {
  const std::string named = environment.Get("MUSTER_TASK");
  if (named.empty() && found.launch && !found.spec.task) return std::nullopt;
  const absl::StatusOr<int> self = found.FindSelf(environment);
  if (self.ok()) return *self;
  const absl::StatusOr<cluster::Task> task = cluster::Task::Parse(named);
  const bool outside =
      task.ok() && (task->job == "ps" || task->job == "evaluator" ||
                    (task->job == "resolver" && found.spec.resolver));
  if (named.empty() || outside) return std::nullopt;
  return self.status();
}

std::string FormatResolutionJson(const cluster::Discovery& found,
                                 std::optional<int> self) {
  const cluster::ClusterSpec& spec = found.spec;
  Json workers = Json::array();
  for (const auto& [task, address] : spec.workers) {
    workers.push_back(
        {{"task", task.ToString()},
         {"address",
          address.host.empty() ? Json() : Json(address.ToString())}});
  }
  Json launch;
  if (found.launch) {
    launch = {{"rank", found.launch->rank},
              {"size", found.launch->size},
              {"local_rank", found.launch->local_rank},
              {"local_size", found.launch->local_size}};
  }
  Json devices = Json::array();
  for (int slot = 0; slot < spec.devices.size(); ++slot) {
    devices.push_back(spec.devices.NameOf(slot));
  }
  Json etcd = Json::array();
  for (const cluster::EtcdMember& member : spec.etcd)
    etcd.push_back(member.ToString());
  const Json all = {
      {"source", found.source},
      {"self", self ? Json(*self) : Json()},
      {"workers", workers},
      {"complete", !found.launch || !found.launch->enrolls},
      {"name", spec.name},
      {"resolver",
       spec.elects_resolver()
           ? Json()
           : Json(spec.resolver.value_or(spec.workers[0].address).ToString())},
      {"etcd", etcd},
      {"devices", devices},
      {"launch", launch},
      {"overruled", found.overruled}};
  return all.dump(-1, ' ', /*ensure_ascii=*/true,
                  Json::error_handler_t::replace) +
         "\n";
}

std::string FormatResolutionText(const cluster::Discovery& found,
                                 std::optional<int> self) {
  constexpr size_t kMostBytes = 4096;
  const cluster::ClusterSpec& spec = found.spec;
  std::string text = absl::StrCat(
      "Cluster \"", collectives::Printable(spec.name, kMostBytes), "\", ",
      found.source == cluster::kDefaultSource
          ? "by default, since no source describes one"
          : "from " + collectives::Printable(found.source, kMostBytes));
  if (!found.overruled.empty()) {
    absl::StrAppend(&text, ", which comes before ",
                    absl::StrJoin(found.overruled, " and "));
  }
  text += "\n";
  for (int index = 0; index < std::ssize(spec.workers); ++index) {
    const auto& [task, address] = spec.workers[index];
    absl::StrAppend(&text, "  ", task.ToString(),
                    address.host.empty() ? "" : " at " + address.ToString(),
                    index == self ? " (this one)\n" : "\n");
  }
  const bool enrolls = found.launch && found.launch->enrolls;
  if (enrolls) {
    text +=
        "  The other hosts will enroll with the first, and so learn their "
        "addresses.\n";
  }
  if (spec.resolver) {
    absl::StrAppend(&text, "  the resolver at ", spec.resolver->ToString(),
                    "\n");
  }
  if (!spec.etcd.empty()) {
    absl::StrAppend(&text, "  the resolver is elected in ", spec.DescribeEtcd(),
                    "\n");
  }
  absl::StrAppend(&text, "Devices: ", spec.devices.ToString(), "\n");
  if (const std::optional<cluster::Launch>& launch = found.launch) {
    absl::StrAppend(&text, "This process is rank ", launch->rank, " of ",
                    launch->size, ", and ", launch->local_rank, " of ",
                    launch->local_size, " on its host.\n");
  } else if (!self) {
    text +=
        "This process is outside the group, or nothing says which worker "
        "it is.\n";
  }
  return text;
}

}  // namespace

int Resolve(const ResolveFlags& flags) {
  const cluster::Environment environment = flags.ToEnvironment();
  const absl::StatusOr<cluster::Discovery> found =
      cluster::Discover(environment);
  if (!found.ok()) return Fail(found.status());
  if (!environment.Has("MUSTER_ADDRESS")) {
    const absl::Status alone = cluster::CheckNoUnknownJob(environment, *found);
    if (!alone.ok()) return Fail(alone);
  }
  const absl::StatusOr<std::optional<int>> self =
      FindPlace(*found, environment);
  if (!self.ok()) return Fail(self.status(), kBadUsage);
  const absl::Status printed =
      Print(flags.json ? FormatResolutionJson(*found, *self)
                       : FormatResolutionText(*found, *self));
  return printed.ok() ? 0 : Fail(printed);
}

}  // namespace muster::cli
