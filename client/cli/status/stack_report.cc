#include "client/cli/status/stack_report.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "collectives/base/limits.h"
#include "collectives/base/text.h"

namespace muster::cli {
namespace {

using collectives::Stack;

std::string SafeName(absl::string_view name) {
  return collectives::Printable(name, 2 * collectives::kMaxNameBytes);
}

// What follows "rank 2: ".
std::string DescribePlace(const v1::DeviceStatus& device) {
  const Stack stack = StackOf(device);
  std::vector<std::string> parts;
  if (device.has_current_call()) {
    parts.push_back(absl::StrCat(
        device.current_call().awaited() ? "waits in " : "has started ",
        DescribeCall(device.current_call())));
  }
  if (stack.frames.empty()) {
    if (!stack.Summary().empty()) parts.push_back(stack.Summary());
    if (!device.has_current_call()) {
      parts.push_back(device.has_last_call()
                          ? "was last in " + DescribeCall(device.last_call())
                          : "has made no call");
    }
  } else if (!device.current_call().awaited()) {
    parts.push_back(stack.Summary());
  }
  std::string text = absl::StrJoin(parts, "; ");
  for (const std::string& line : stack.Lines())
    absl::StrAppend(&text, "\n      ", line);
  return text;
}

}  // namespace

Stack StackOf(const v1::DeviceStatus& device) {
  Stack stack{static_cast<Stack::State>(device.stack().state())};
  for (const v1::Stack::Frame& frame : device.stack().frames()) {
    stack.frames.push_back({SafeName(frame.file()), frame.line(),
                            SafeName(frame.function()), frame.in_library()});
  }
  return stack;
}

std::string AtSite(const std::string& site) {
  return site.empty() ? "" : " at " + SafeName(site);
}

std::string OfJob(const std::string& job) {
  return job.empty() ? "" : absl::StrCat(" of job \"", SafeName(job), "\"");
}

std::string DescribeCall(const v1::MemberCall& call) {
  return absl::StrCat(SafeName(call.title()), " of group \"",
                      SafeName(call.group()), "\"", AtSite(call.site()));
}

std::string FormatStacks(const ClusterState& cluster) {
  std::map<std::pair<std::string, std::string>, std::vector<int>>
      ranks_by_place;
  for (const Answer& daemon : cluster.daemons) {
    if (!daemon.status.ok()) continue;
    for (const v1::DeviceStatus& device : daemon.status->devices()) {
      if (device.has_stack() && device.has_rank())
        ranks_by_place[{device.job(), DescribePlace(device)}].push_back(
            device.rank());
    }
  }
  std::vector<std::tuple<std::string, std::vector<int>, std::string>>
      paragraphs;
  for (auto& [place, ranks] : ranks_by_place) {
    std::ranges::sort(ranks);
    paragraphs.emplace_back(place.first, ranks, place.second);
  }
  std::ranges::sort(paragraphs);
  std::string text =
      paragraphs.empty() ? "" : "  Stacks, innermost frame first:\n";
  for (const auto& [job, ranks, place] : paragraphs)
    absl::StrAppend(&text, "    ", collectives::FormatRanks(ranks), OfJob(job),
                    ": ", place, "\n");
  return text;
}

nlohmann::ordered_json StackJson(const v1::DeviceStatus& device) {
  auto frames = nlohmann::ordered_json::array();
  for (const Stack::Frame& frame : StackOf(device).frames) {
    frames.push_back({{"file", frame.file},
                      {"line", frame.line},
                      {"function", frame.function}});
  }
  return {{"state", absl::AsciiStrToLower(
                        v1::Stack::State_Name(device.stack().state()))},
          {"frames", std::move(frames)}};
}

nlohmann::ordered_json MemberCallJson(const v1::MemberCall& call) {
  return {{"title", call.title()},
          {"group", call.group()},
          {"site", call.site().empty() ? nlohmann::ordered_json()
                                       : nlohmann::ordered_json(call.site())},
          {"started_seconds_ago", call.started_seconds_ago()}};
}

}  // namespace muster::cli
