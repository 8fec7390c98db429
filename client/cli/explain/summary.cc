#include "client/cli/explain/summary.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "client/cli/status/stack_report.h"
#include "collectives/base/text.h"

namespace muster::cli {
namespace {

using Code = absl::StatusCode;

constexpr size_t kMostClauses = 6;

// What the dumps say of one rank.
struct Whereabouts {
  const v1::DeviceStatus* device = nullptr;  // Null without its worker's dump.
  std::string call;  // That it is in: "all_reduce at train.py:26".
  bool at_fault = false;
};

std::string ShortCall(const v1::MemberCall& call) {
  return call.collective() + AtSite(call.site());
}

// A worker knows of the calls of others that have sent their rows.
void AddPendingCalls(const v1::GroupStatus& group,
                     std::map<int, Whereabouts>& ranks) {
  for (const v1::PendingCall& pending : group.pending()) {
    for (const v1::PendingCall::Callers& callers : pending.callers()) {
      for (const int rank : callers.ranks()) {
        if (rank < 0 || rank >= group.world_ranks_size()) continue;
        Whereabouts& known = ranks[group.world_ranks(rank)];
        if (known.call.empty())
          known.call = pending.collective() + AtSite(callers.site());
      }
    }
  }
}

std::map<int, Whereabouts> LocateRanks(const Failure& failure) {
  const v1::Dump& first = failure.dumps.front();
  std::map<int, Whereabouts> ranks;
  for (int rank = 0; rank < first.status().groups(0).members_size(); ++rank)
    ranks[rank] = {};
  for (const int rank : first.error().ranks()) ranks[rank].at_fault = true;
  for (const v1::Dump& dump : failure.dumps) {
    for (const v1::GroupStatus& group : dump.status().groups())
      AddPendingCalls(group, ranks);
  }
  for (const v1::Dump& dump : failure.dumps) {
    for (const v1::DeviceStatus& device : dump.status().devices()) {
      if (!device.has_rank()) continue;
      Whereabouts& known = ranks[device.rank()];
      known.device = &device;
      known.call =
          device.has_current_call() ? ShortCall(device.current_call()) : "";
    }
  }
  return ranks;
}

// Completes "rank 1 ...", here and in the next.
std::string DescribeLoss(const Whereabouts& rank, absl::string_view event) {
  if (!rank.call.empty()) return absl::StrCat(event, " in ", rank.call);
  if (rank.device == nullptr || !rank.device->has_last_call())
    return std::string(event);
  return absl::StrCat(event, " after ", ShortCall(rank.device->last_call()));
}

std::string DescribeRank(const Whereabouts& rank, Code code) {
  if (rank.at_fault && code == Code::kUnavailable)
    return DescribeLoss(rank, "is lost");
  if (rank.at_fault && code == Code::kCancelled)
    return DescribeLoss(rank, "has aborted");
  if (rank.at_fault && code != Code::kDeadlineExceeded && !rank.call.empty())
    return "is at fault in " + rank.call;
  if (rank.device == nullptr) {
    return !rank.call.empty() ? "waits in " + rank.call
           : rank.at_fault    ? "is absent, with no dump"
                              : "has no dump";
  }
  // A call that it does not wait for says less than its stack.
  const collectives::Stack stack = StackOf(*rank.device);
  const bool is_elsewhere =
      rank.call.empty() ||
      (rank.at_fault && (!rank.device->current_call().awaited() ||
                         stack.state == collectives::Stack::State::kStopped));
  if (is_elsewhere && !stack.Summary().empty()) return stack.Summary();
  if (!rank.call.empty()) return "waits in " + rank.call;
  return rank.device->has_last_call()
             ? "was last in " + ShortCall(rank.device->last_call())
             : "has made no call";
}

// For a phrase that starts with its verb.
std::string Plural(const std::string& phrase) {
  const size_t end = phrase.find(' ');
  return absl::StrReplaceAll(phrase.substr(0, end), {{"is", "are"},
                                                     {"was", "were"},
                                                     {"has", "have"},
                                                     {"waits", "wait"},
                                                     {"holds", "hold"}}) +
         phrase.substr(end);
}

}  // namespace

std::string Summarize(const Failure& failure) {
  const auto code = static_cast<Code>(failure.dumps.front().error().code());
  // By whether they are blameless, and by the phrase.
  std::map<std::pair<bool, std::string>, std::vector<int>> alike;
  for (const auto& [rank, known] : LocateRanks(failure))
    alike[{!known.at_fault, DescribeRank(known, code)}].push_back(rank);
  std::vector<std::tuple<bool, std::vector<int>, std::string>> sorted;
  sorted.reserve(alike.size());
  for (const auto& [key, ranks] : alike)
    sorted.emplace_back(key.first, ranks, key.second);
  std::ranges::sort(sorted);
  std::vector<std::string> clauses;
  clauses.reserve(sorted.size());
  for (const auto& [is_blameless, ranks, phrase] : sorted) {
    clauses.push_back(
        absl::StrCat(collectives::FormatRanks(ranks), " ",
                     ranks.size() == 1 ? phrase : Plural(phrase)));
  }
  return collectives::Printable(
      collectives::JoinFirstFew(std::move(clauses), kMostClauses, "; "),
      std::string::npos);
}

}  // namespace muster::cli
