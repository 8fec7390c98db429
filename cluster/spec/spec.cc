#include "cluster/spec/spec.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "cluster/spec/diagnostic.h"
#include "collectives/base/stable_hash.h"
#include "collectives/base/status_macros.h"

namespace muster::cluster {
namespace {

// "chief:0, worker:0 to worker:7".
std::string ListTasks(const std::vector<WorkerSpec>& workers) {
  std::vector<std::string> runs;
  for (size_t first = 0, end = 0; first < workers.size(); first = end) {
    const Task& task = workers[first].task;
    while (end < workers.size() && workers[end].task.job == task.job) ++end;
    runs.push_back(task.ToString());
    if (end - first > 1) {
      absl::StrAppend(&runs.back(), end - first > 2 ? " to " : ", ",
                      workers[end - 1].task.ToString());
    }
  }
  return absl::StrJoin(runs, ", ");
}

}  // namespace

absl::StatusOr<Task> Task::Parse(absl::string_view text) {
  std::string name = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  if (absl::StartsWith(name, "/job:")) {
    name = absl::StrReplaceAll(absl::StripPrefix(name, "/job:"),
                               {{"/replica:0/task:", ":"}, {"/task:", ":"}});
  }
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(name, absl::MaxSplits(':', 1));
  Task task{.job = parts.first};
  const bool needs_index = absl::StrContains(name, ":") || task.job == "worker";
  if (task.job.empty() ||
      !std::all_of(task.job.begin(), task.job.end(), absl::ascii_isalpha) ||
      (needs_index && !absl::SimpleAtoi(parts.second, &task.index)) ||
      task.index < 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(text),
        " is not a task; write a job and an index from 0, as in worker:1"));
  }
  return task;
}

std::string Task::ToString() const { return absl::StrCat(job, ":", index); }

bool Task::InGroup() const {
  return job == "chief" || job == "master" || job == "worker";
}

absl::StatusOr<EtcdMember> EtcdMember::Parse(absl::string_view text) {
  const std::string lower =
      absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  absl::string_view rest = absl::StripSuffix(lower, "/");
  const bool is_https = absl::ConsumePrefix(&rest, "https://");
  MUSTER_ASSIGN_OR_RETURN(Address address,
                          Address::Parse(absl::StripPrefix(rest, "http://")));
  if (address.IsWildcard()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "address ", Quoted(text), " is a wildcard; name etcd's host"));
  }
  return EtcdMember{std::move(address), is_https};
}

absl::StatusOr<std::vector<EtcdMember>> EtcdMember::ParseAll(
    absl::string_view text) {
  std::vector<EtcdMember> members;
  for (const absl::string_view each :
       absl::StrSplit(text, absl::ByAnyChar(", \t\r\n"), absl::SkipEmpty())) {
    MUSTER_ASSIGN_OR_RETURN(members.emplace_back(), Parse(each));
  }
  return members;
}

std::string EtcdMember::ToString() const {
  return (is_https ? "https://" : "") + address.ToString();
}

std::string ClusterSpec::DescribeEtcd() const {
  std::vector<std::string> addresses;
  addresses.reserve(etcd.size());
  for (const EtcdMember& member : etcd)
    addresses.push_back(member.address.ToString());
  std::ranges::sort(addresses);
  return absl::StrCat("etcd (", absl::StrJoin(addresses, ", "), ")");
}

absl::StatusOr<int> ClusterSpec::IndexOf(const Task& wanted) const {
  for (size_t i = 0; i < workers.size(); ++i) {
    if (workers[i].task == wanted) return static_cast<int>(i);
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "task ", wanted.ToString(),
      wanted.InGroup() ? " is not in the cluster" : " is outside the group",
      "; the workers are ", ListTasks(workers)));
}

absl::StatusOr<int> ClusterSpec::FindSelf(absl::string_view flag) const {
  if (!flag.empty()) {
    MUSTER_ASSIGN_OR_RETURN(const Task named, Task::Parse(flag));
    return IndexOf(named);
  }
  if (task) return IndexOf(*task);
  if (workers.size() == 1) return 0;
  return absl::InvalidArgumentError(absl::StrCat(
      "nothing says which worker this is; pass --task with one of ",
      ListTasks(workers)));
}

uint64_t ClusterSpec::Fingerprint() const {
  std::string text = absl::StrCat(name.size(), " ", name, "\n");
  for (const WorkerSpec& worker : workers) {
    absl::StrAppend(&text, worker.task.ToString(), " ",
                    worker.address.ToString(), "\n");
  }
  absl::StrAppend(&text, resolver ? resolver->ToString() : "", "\n",
                  absl::ToInt64Milliseconds(heartbeat_timeout),
                  elects_resolver() ? DescribeEtcd() : "");
  return collectives::StableHash(text);
}

}  // namespace muster::cluster
