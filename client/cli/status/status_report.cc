#include "client/cli/status/status_report.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "client/cli/status/stack_report.h"
#include "collectives/base/text.h"

namespace muster::cli {
namespace {

using Json = nlohmann::ordered_json;
using collectives::FormatRanks;

// The text leaves off the rest of a longer list. JSON has it all.
constexpr size_t kMostListed = 10;

// For text that need not have passed through a daemon's own escaping.
std::string OnOneLine(absl::string_view text) {
  return collectives::Printable(text, std::string::npos);
}

// A reader of JSON may well print what it finds.
void MakePrintable(Json& json) {
  if (json.is_string()) {
    json = collectives::PrintableLines(json.get_ref<const std::string&>());
  } else if (json.is_structured()) {
    for (Json& part : json) MakePrintable(part);
  }
}

std::string StateName(const v1::DeviceStatus& device) {
  return absl::AsciiStrToLower(v1::DeviceStatus::State_Name(device.state()));
}

std::string CodeName(int code) {
  return absl::StatusCodeToString(static_cast<absl::StatusCode>(code));
}

Json EngineJson(v1::Engine engine) {
  return engine == v1::NO_ENGINE ? Json() : Json(EngineName(engine));
}

// The daemons to which this one has no link.
std::vector<std::string> Unlinked(const v1::WorkerStatus& status) {
  std::vector<std::string> tasks;
  if (status.task() == kResolverTask) return tasks;
  for (const auto& peer : status.workers()) {
    if (!peer.connected()) tasks.push_back(peer.task());
  }
  if (!status.resolver_connected()) tasks.emplace_back(kResolverTask);
  return tasks;
}

const char* LinkName(const v1::WorkerStatus::Stall& stall) {
  return stall.control() ? "control" : "data";
}

void AppendDaemon(const Answer& daemon, std::string& text) {
  absl::StrAppend(&text, "  ", daemon.task.empty() ? "daemon" : daemon.task,
                  " at ", OnOneLine(daemon.address));
  if (daemon.status.status() == NotAsked()) {
    text += " was not asked\n";
    return;
  }
  if (!daemon.status.ok()) {
    absl::StrAppend(&text, " is NOT ANSWERING: ",
                    OnOneLine(daemon.status.status().message()), "\n");
    return;
  }
  const v1::WorkerStatus& status = *daemon.status;
  absl::StrAppend(&text, " (", OnOneLine(status.host()), ", pid ", status.pid(),
                  ")");
  if (const std::vector<std::string> tasks = Unlinked(status); !tasks.empty()) {
    absl::StrAppend(&text, " has no link to ", absl::StrJoin(tasks, ", "));
  }
  text += '\n';
  for (const auto& peer : status.workers()) {
    if (!peer.stall().in_this_epoch()) continue;
    absl::StrAppendFormat(&text, "    its %s link to %s STALLED %.1f s ago\n",
                          LinkName(peer.stall()), peer.task(),
                          peer.stall().seconds_ago());
  }
  size_t free = 0;
  for (const v1::DeviceStatus& device : status.devices()) {
    if (device.state() == v1::DeviceStatus::FREE && ++free > kMostListed)
      continue;
    absl::StrAppend(&text, "    ", device.name(), "  ",
                    absl::StrReplaceAll(StateName(device), {{"_", " "}}));
    if (!device.job().empty())
      absl::StrAppend(&text, ", job \"", device.job(), "\"");
    if (device.has_rank()) absl::StrAppend(&text, ", rank ", device.rank());
    if (!device.member().empty())
      absl::StrAppend(&text, ", \"", device.member(), "\"");
    if (device.pid() != 0) {
      absl::StrAppend(&text, " (", device.host(), ", pid ", device.pid(), ")");
    }
    text += '\n';
  }
  if (free > kMostListed)
    absl::StrAppend(&text, "    and ", free - kMostListed, " more free\n");
}

// It ends the line of those that have arrived.
void AppendSites(const CallState& call, std::string& text) {
  if (call.callers.size() == 1 &&
      call.callers.begin()->second == call.arrived) {
    absl::StrAppend(&text, ",", AtSite(call.callers.begin()->first), "\n");
    return;
  }
  text += '\n';
  size_t listed = 0;
  for (const auto& [site, ranks] : call.callers) {
    if (++listed > kMostListed) break;
    absl::StrAppend(&text, "        ", FormatRanks(ranks), AtSite(site), "\n");
  }
}

std::string DescribeAbsent(const CallState::AbsentRank& absent) {
  if (absent.current_call)
    return "which waits in " + DescribeCall(*absent.current_call);
  if (!absent.last_call) return "with no recent call";
  return absl::StrFormat("whose last call was %s%s, %.1f s ago",
                         absent.last_call->title(),
                         AtSite(absent.last_call->site()),
                         absent.last_call->started_seconds_ago());
}

void AppendCall(const CallState& call, const GroupSummary& group,
                std::string& text) {
  absl::StrAppendFormat(&text, "    %s has %s for %.1f s\n", call.title,
                        call.engine == v1::NCCL_ENGINE ? "run on NCCL"
                        : call.engine == v1::DELEGATE  ? "run on the delegate"
                        : call.moving                  ? "run"
                                                       : "waited",
                        call.waited_seconds);
  if (!call.arrived.empty()) {
    absl::StrAppend(&text, "      arrived: ", FormatRanks(call.arrived));
    AppendSites(call, text);
  }
  std::vector<int> others;
  for (size_t i = 0; i < call.missing.size(); ++i) {
    const int rank = call.missing[i].rank;
    if (i >= kMostListed) {
      others.push_back(rank);
      continue;
    }
    absl::StrAppendFormat(&text, "      missing: rank %d (%s), %s\n", rank,
                          group.members[rank], DescribeAbsent(call.missing[i]));
  }
  if (!others.empty()) {
    absl::StrAppend(&text, "      missing: ", FormatRanks(others), "\n");
  }
  if (!call.unknown.empty()) {
    absl::StrAppend(&text, "      unknown: ", FormatRanks(call.unknown),
                    ", for which no worker answers\n");
  }
}

void AppendGroup(const GroupSummary& group, std::string& text) {
  absl::StrAppendFormat(&text, "  Group \"%s\"%s, epoch %d: size %d, %s",
                        group.name, OfJob(group.job), group.epoch,
                        group.members.size(),
                        group.error.has_value() ? "BROKEN" : "not broken");
  if (group.joiners > 0) {
    absl::StrAppend(&text, ", ", group.joiners, " waiting to join");
  }
  text += '\n';
  if (group.delegate_calls > 0) {
    absl::StrAppend(&text, "    calls checked for the delegate: ",
                    group.delegate_calls, "\n");
  }
  if (group.nccl_calls > 0 || !group.why_not_nccl.empty()) {
    absl::StrAppend(&text, "    calls by engine: nccl ", group.nccl_calls,
                    ", cpu ", group.cpu_calls,
                    group.why_not_nccl.empty() ? "" : "; no NCCL, as ",
                    group.why_not_nccl, "\n");
  }
  if (group.error.has_value()) {
    absl::StrAppend(
        &text, "    ", CodeName(group.error->code()), ": ",
        absl::StrReplaceAll(group.error->message(), {{"\n", "\n    "}}), "\n");
  }
  const int64_t shown = std::min(group.pending.size(), kMostListed);
  for (int64_t i = 0; i < shown; ++i) AppendCall(group.pending[i], group, text);
  if (group.pending_count > shown) {
    absl::StrAppend(&text, "    and ", group.pending_count - shown,
                    " more pending\n");
  }
}

Json StallsJson(const v1::WorkerStatus& status) {
  Json stalls = Json::array();
  for (const auto& peer : status.workers()) {
    if (!peer.stall().in_this_epoch()) continue;
    stalls.push_back({{"to", peer.task()},
                      {"link", LinkName(peer.stall())},
                      {"seconds_ago", peer.stall().seconds_ago()}});
  }
  return stalls;
}

Json DaemonJson(const Answer& daemon) {
  Json json = {{"task", daemon.task},
               {"address", daemon.address},
               {"answering", daemon.status.ok()}};
  if (daemon.status.status() == NotAsked()) {
    json["answering"] = nullptr;
    return json;
  }
  if (!daemon.status.ok()) {
    json["error"] = std::string(daemon.status.status().message());
    return json;
  }
  const v1::WorkerStatus& status = *daemon.status;
  json.update({{"host", status.host()},
               {"pid", status.pid()},
               {"socket", status.socket()},
               {"no_link_to", Unlinked(status)},
               {"stalled_links", StallsJson(status)},
               {"frames_sent", status.frames_sent()},
               {"tensor_bytes_sent", status.tensor_bytes_sent()},
               {"devices", Json::array()}});
  for (const v1::DeviceStatus& device : status.devices()) {
    json["devices"].push_back(
        {{"name", device.name()},
         {"state", StateName(device)},
         {"rank", device.has_rank() ? Json(device.rank()) : Json()},
         {"host", device.host().empty() ? Json() : Json(device.host())},
         {"pid", device.pid() == 0 ? Json() : Json(device.pid())}});
    Json& added = json["devices"].back();
    if (!device.job().empty()) added["job"] = device.job();
    if (!device.member().empty()) added["member"] = device.member();
    if (device.has_current_call())
      added["current_call"] = MemberCallJson(device.current_call());
    if (device.has_last_call())
      added["last_call"] = MemberCallJson(device.last_call());
    if (device.has_stack()) added["stack"] = StackJson(device);
  }
  return json;
}

Json CallJson(const CallState& call) {
  Json missing = Json::array();
  for (const auto& [rank, last, current] : call.missing) {
    Json last_call;
    if (last.has_value()) {
      last_call = {{"title", last->title()},
                   {"site", last->site().empty() ? Json() : Json(last->site())},
                   {"started_seconds_ago", last->started_seconds_ago()},
                   {"code", CodeName(last->code())}};
    }
    missing.push_back({{"rank", rank}, {"last_call", last_call}});
    if (current) missing.back()["current_call"] = MemberCallJson(*current);
  }
  Json sites = Json::array();
  for (const auto& [site, ranks] : call.callers)
    sites.push_back({{"site", site}, {"ranks", ranks}});
  return {{"title", call.title},     {"waited_seconds", call.waited_seconds},
          {"moving", call.moving},   {"arrived", call.arrived},
          {"sites", sites},          {"missing", missing},
          {"unknown", call.unknown}, {"engine", EngineJson(call.engine)}};
}

Json GroupJson(const GroupSummary& group) {
  Json error;
  if (group.error.has_value()) {
    const auto& ranks = group.error->ranks();
    error = {{"code", CodeName(group.error->code())},
             {"message", group.error->message()},
             {"ranks", std::vector<int>(ranks.begin(), ranks.end())}};
  }
  Json pending = Json::array();
  for (const CallState& call : group.pending) pending.push_back(CallJson(call));
  return {{"name", group.name},
          {"job", group.job.empty() ? Json() : Json(group.job)},
          // As text, since many readers of JSON keep only 53 bits of a number.
          {"key", absl::StrFormat("%016x", group.key)},
          {"epoch", group.epoch},
          {"members", group.members},
          {"broken", group.error.has_value()},
          {"error", error},
          {"joiners", group.joiners},
          {"calls_by_engine",
           {{"cpu", group.cpu_calls},
            {"nccl", group.nccl_calls},
            {"delegate", group.delegate_calls}}},
          {"why_not_nccl",
           group.why_not_nccl.empty() ? Json() : Json(group.why_not_nccl)},
          {"pending_count", group.pending_count},
          {"pending", pending}};
}

Json ClusterJson(const ClusterState& cluster) {
  Json json = {{"name", cluster.name.empty() ? Json() : Json(cluster.name)},
               {"resolver", nullptr},
               {"workers", Json::array()},
               {"groups", Json::array()}};
  for (const Answer& daemon : cluster.daemons) {
    if (daemon.address == cluster.resolver_address) {
      json["resolver"] = DaemonJson(daemon);
      json["resolver"].erase("devices");
    }
    if (daemon.task != kResolverTask || cluster.name.empty()) {
      json["workers"].push_back(DaemonJson(daemon));
    }
  }
  for (const GroupSummary& group : cluster.groups) {
    json["groups"].push_back(GroupJson(group));
  }
  return json;
}

}  // namespace

std::string FormatStatusText(absl::Span<const ClusterState> clusters) {
  std::string text;
  for (const ClusterState& cluster : clusters) {
    if (!text.empty()) text += '\n';
    text += cluster.name.empty() ? "No answer from:\n"
            : cluster.resolver_address.empty()
                ? absl::StrFormat("Cluster \"%s\", with no resolver elected\n",
                                  cluster.name)
                : absl::StrFormat("Cluster \"%s\", with its resolver at %s\n",
                                  cluster.name, cluster.resolver_address);
    for (const Answer& daemon : cluster.daemons) AppendDaemon(daemon, text);
    for (const GroupSummary& group : cluster.groups) AppendGroup(group, text);
    if (cluster.groups.empty() && !cluster.name.empty()) {
      text += "  No group.\n";
    }
    text += FormatStacks(cluster);
  }
  std::vector<std::string> lines = absl::StrSplit(text, '\n');
  for (std::string& line : lines) line = OnOneLine(line);
  return absl::StrJoin(lines, "\n");
}

std::string FormatStatusJson(absl::Span<const ClusterState> clusters) {
  Json report = {{"clusters", Json::array()}};
  for (const ClusterState& cluster : clusters) {
    report["clusters"].push_back(ClusterJson(cluster));
  }
  MakePrintable(report);
  return report.dump() + "\n";
}

}  // namespace muster::cli
