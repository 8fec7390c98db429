#include "collectives/group/stall_diagnosis.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "collectives/agreement/first_cause.h"
#include "collectives/agreement/mismatch.h"
#include "collectives/base/errors.h"
#include "collectives/base/limits.h"
#include "collectives/base/text.h"
#include "collectives/group/call_history.h"

namespace muster::collectives {
namespace {

using ReportedWait = StallReport::Wait;

constexpr size_t kMostCycleRanks = 16;
constexpr size_t kMostReportedLines = 16;

std::string FromPeer(absl::string_view text) {
  return Printable(text, kMaxReasonBytes);
}

bool IsBlocked(const StallReport::Replica& replica) {
  return !replica.waits.empty() && replica.waits.front().awaited;
}

// The waits that keep the replica: those that it awaits if there are any, and
// of these, the ones that need most.
std::vector<const ReportedWait*> DecisiveWaits(
    const StallReport::Replica& replica) {
  std::vector<const ReportedWait*> waits;
  for (const ReportedWait& wait : replica.waits) {
    if (wait.awaited == IsBlocked(replica)) waits.push_back(&wait);
  }
  std::ranges::stable_sort(waits, {}, &ReportedWait::kind);
  return waits;
}

bool OnlyListens(const ReportedWait* wait) {
  return !wait->awaited && wait->instance == StallQuery::kUnmade;
}

// "it is in ...", and the frames on lines of their own.
std::string DescribePlace(const std::vector<std::string>& place) {
  std::string text = "it " + FromPeer(place.front());
  const size_t lines = std::min(place.size(), kMostReportedLines);
  for (size_t i = 1; i < lines && lines > 2; ++i)
    absl::StrAppend(&text, i == 1 ? ":" : "", "\n      ", FromPeer(place[i]));
  return text;
}

}  // namespace

StallDiagnosis::StallDiagnosis(
    const GroupState& world, const GroupState& group, const Call& call,
    absl::Span<const std::optional<ReceivedReport>> reports)
    : world_(world),
      group_(group),
      call_(call),
      reports_(reports),
      replicas_(world.view().size()) {
  for (int worker = 0; worker < std::ssize(reports); ++worker) {
    if (!reports[worker]) continue;
    for (const Replica& replica : reports[worker]->report.replicas) {
      if (world.view().IsOn(worker, ToInt(replica.rank)))
        replicas_[ToInt(replica.rank)] = &replica;
    }
  }
  needed_ = Needed();
  verdict_ = FollowWaits(needed_, [this](int rank) { return WaiterOf(rank); });
  const auto is_unheard = [this](int rank) {
    return !ReportOn(rank) && DepartureOf(rank) == nullptr;
  };
  // Any member may hold up a pipeline that the call shares.
  lacks_report_ =
      std::ranges::any_of(
          group.view().WorldRanks(),
          [&](int rank) { return is_unheard(rank) && !HasLeftGroup(rank); }) ||
      std::ranges::any_of(verdict_.ranks, [&](const auto& entry) {
        return is_unheard(entry.first);
      });
}

// One that has only closed the subgroup goes on in the world.
const Departures::Entry* StallDiagnosis::DepartureOf(int rank) const {
  const Departures::Entry* from_world = world_.departures().Find(rank);
  return from_world != nullptr && HasLeftGroup(rank)
             ? group_.departures().Find(MemberOf(rank))
             : from_world;
}

bool StallDiagnosis::HasLeftGroup(int rank) const {
  return MemberOf(rank) >= 0 &&
         group_.departures().Find(MemberOf(rank)) != nullptr;
}

// One who has arrived since its report is no longer absent.
bool StallDiagnosis::IsAbsent(int rank) const {
  const int member = MemberOf(rank);
  return member >= 0 && call_.Concerns(member) && !HasLeftGroup(rank) &&
         call_.table[member] == nullptr && replicas_[rank] != nullptr &&
         replicas_[rank]->absent;
}

// One that has left has either finished the call or failed it.
std::vector<int> StallDiagnosis::Needed() const {
  std::vector<int> needed;
  for (const int rank : group_.view().WorldRanks()) {
    if (HasLeftGroup(rank)) continue;
    const Replica* replica = replicas_[rank];
    // It holds up whatever shares its pipeline, even another pair's call.
    const bool stalls = replica != nullptr && !replica->stall.empty() &&
                        replica->stalled_in == group_.view().key;
    if (stalls || IsAbsent(rank) ||
        (!ReportOn(rank) && call_.Concerns(MemberOf(rank)))) {
      needed.push_back(rank);
    }
  }
  return needed;
}

Waiter StallDiagnosis::WaiterOf(int rank) const {
  using enum Waiter::State;
  const Replica* replica = replicas_[rank];
  if (replica == nullptr || replica->stopped || !replica->stall.empty() ||
      DepartureOf(rank) != nullptr) {
    return {kCause};
  }
  const std::vector<const ReportedWait*> waits = DecisiveWaits(*replica);
  const int member = MemberOf(rank);
  Waiter waiter{.is_caller = member >= 0 && (call_.table[member] != nullptr ||
                                             !replica->absent)};
  std::set<int> others;
  if (waits.empty()) {
    waiter.state = replica->told.ok() ? kCause : kHeldUp;
    for (const int other : RanksAtFault(replica->told)) others.insert(other);
  } else if (waits.front()->kind == ReportedWait::For::kTransfer) {
    waiter.state = kHeldUp;
  } else if (!replica->place.empty() &&
             std::ranges::all_of(waits, OnlyListens)) {
    waiter.state = kListening;
  } else {
    // Reports are made at different moments. Only waits that all began before
    // the query have surely been there at the same time.
    const bool is_sure =
        IsBlocked(*replica) && waits.front()->age >= ReportOn(rank)->delay;
    waiter.state = !is_sure ? kUnsure
                   : waits.front()->kind == ReportedWait::For::kAllOf
                       ? kBlocked
                       : kBlockedOnAny;
  }
  for (const ReportedWait* wait : waits) {
    if (waiter.state == kBlocked && wait->kind != ReportedWait::For::kAllOf)
      break;
    for (const int other : AwaitedIn(*wait, rank)) others.insert(other);
  }
  for (const int other : others) {
    if (other >= 0 && other < std::ssize(replicas_) && other != rank)
      waiter.waits_for.push_back(other);
  }
  return waiter;
}

int64_t StallDiagnosis::TablesAt(int rank, uint64_t group_key) const {
  const auto& relayed = ReportOn(rank)->report.relayed;
  const auto tables = relayed.find(group_key);
  return tables == relayed.end() ? 0 : tables->second;
}

std::vector<int> StallDiagnosis::AwaitedIn(const ReportedWait& wait,
                                           int waiter) const {
  std::vector<int> ranks;
  if (wait.kind == ReportedWait::For::kTransfer) {
    for (const Replica* other : replicas_) {
      if (other != nullptr && !other->stall.empty() &&
          other->stalled_in == wait.group_key) {
        ranks.push_back(ToInt(other->rank));
      }
    }
    return ranks;
  }
  if (wait.group_key == group_.view().key && wait.instance == call_.instance &&
      wait.instance != StallQuery::kUnmade)
    return needed_;
  const auto is_same_call = [&](const ReportedWait& other) {
    return other.group_key == wait.group_key && other.instance == wait.instance;
  };
  for (const int rank : wait.ranks) {
    if (rank < 0 || rank >= std::ssize(replicas_)) continue;
    const Replica* other = replicas_[rank];
    // One with more tables may be done with a call whose table a relay holds.
    const bool has_made_it =
        other != nullptr && wait.instance != StallQuery::kUnmade &&
        (TablesAt(rank, wait.group_key) > TablesAt(waiter, wait.group_key) ||
         std::ranges::any_of(other->waits, is_same_call));
    if (!has_made_it) ranks.push_back(rank);
  }
  return ranks;
}

absl::Status StallDiagnosis::ToError(absl::string_view headline,
                                     absl::string_view footnote) const {
  std::vector<Finding> members;
  std::vector<Finding> outsiders;
  std::vector<int> at_fault;
  for (const auto& [rank, is_at_fault] : verdict_.ranks) {
    if (is_at_fault) at_fault.push_back(rank);
    const int member = MemberOf(rank);
    (member >= 0 ? members : outsiders)
        .push_back({member >= 0 ? member : rank, is_at_fault, Describe(rank)});
  }
  std::ranges::sort(members, {}, &Finding::rank);
  std::vector<Finding> callers;
  for (const int rank : group_.view().WorldRanks()) {
    std::string text =
        verdict_.ranks.contains(rank) ? "" : DescribeCaller(rank);
    if (!text.empty()) callers.push_back({MemberOf(rank), false, text});
  }
  const std::string message = absl::StrCat(
      headline, DescribeCycle(), ListFindings(group_.view(), members),
      ListFindings(world_.view(), outsiders, "world "),
      ListFindings(group_.view(), callers), CompareRecentCalls(), footnote);
  const auto error_for = [&](const std::vector<int>& ranks) {
    return Fault(absl::StatusCode::kDeadlineExceeded, message, ranks);
  };
  const std::vector<int> inside = group_.view().MembersAmong(at_fault);
  return inside.size() == at_fault.size()
             ? error_for(inside)
             : Carrying(error_for(inside), error_for(at_fault));
}

std::string StallDiagnosis::Describe(int rank) const {
  if (const Departures::Entry* left = DepartureOf(rank)) return left->event;
  if (!ReportOn(rank)) return "its worker does not answer";
  if (replicas_[rank] == nullptr) return "has left";
  const Replica& replica = *replicas_[rank];
  std::vector<std::string> parts;
  if (!replica.stall.empty()) {
    parts.push_back(FromPeer(replica.stall));
  } else if (!IsAbsent(rank)) {
    parts.push_back(DescribeActivity(replica));
  } else {
    const bool is_creation =
        call_.AnyDescriptor(group_.view()).collective == Collective::kSubgroup;
    parts.emplace_back(is_creation || ReportOn(rank)->report.no_such_group
                           ? "has not made this subgroup"
                           : "has not made the call");
    if (!replica.recent.empty() || !replica.told.ok()) {
      parts.push_back(DescribeActivity(replica));
    } else if (!is_creation) {
      parts.back() += ", or any other";
    }
  }
  if (!replica.place.empty()) parts.push_back(DescribePlace(replica.place));
  return absl::StrJoin(parts, "; ");
}

std::string StallDiagnosis::DescribeActivity(const Replica& replica) const {
  if (const auto waits = DecisiveWaits(replica); !waits.empty()) {
    const ReportedWait& wait = *waits.front();
    std::string text = "it waits " + FromPeer(wait.text);
    if (const std::vector<int> ranks = AwaitedIn(wait, ToInt(replica.rank));
        !ranks.empty() && wait.instance != StallQuery::kUnmade) {
      absl::StrAppend(&text, ", for ", NameRanks(ranks));
    }
    return wait.awaited ? text : text + ", but asynchronously";
  }
  if (!replica.told.ok()) {
    const absl::string_view told = replica.told.message();
    return "it had been told: " + FromPeer(told.substr(0, told.find('\n')));
  }
  if (replica.recent.empty()) return "it has made no call";
  return absl::StrCat(
      IsAbsent(ToInt(replica.rank)) ? "its last was " : "its last call was ",
      FromPeer(replica.recent.back()), ", ", FormatSeconds(replica.idle),
      " ago");
}

// Empty unless the rank is in the call.
std::string StallDiagnosis::DescribeCaller(int rank) const {
  const auto& descriptor = call_.table[MemberOf(rank)];
  // A matched Send stands in for its Recv, if that is on another worker.
  if (descriptor != nullptr &&
      (!call_.partner || group_.view().IsLocal(MemberOf(rank)))) {
    return "in " + TitleAndSite(*descriptor, call_.instance);
  }
  return replicas_[rank] == nullptr || replicas_[rank]->call.empty()
             ? ""
             : "in " + FromPeer(replicas_[rank]->call);
}

std::string StallDiagnosis::DescribeCycle() const {
  const std::vector<int>& cycle = verdict_.cycle;
  if (cycle.empty()) return "";
  std::vector<std::string> names;
  for (size_t i = 1; i < std::min(cycle.size(), kMostCycleRanks); ++i)
    names.push_back(NameRanks({cycle[i]}));
  names.push_back(cycle.size() > kMostCycleRanks
                      ? absl::StrCat(cycle.size() - kMostCycleRanks,
                                     " more in turn, and the last for ",
                                     NameRanks({cycle.front()}))
                      : NameRanks({cycle.front()}));
  return absl::StrCat("\n  This is a deadlock: ", NameRanks({cycle.front()}),
                      " waits for ", absl::StrJoin(names, ", which waits for "),
                      ".");
}

// An absent rank that is merely late has the same calls as the others, less the
// newest.
std::string StallDiagnosis::CompareRecentCalls() const {
  std::vector<RecentCalls> ranks;
  std::set<std::string> calls_of_callers;
  std::set<std::string> last_calls_of_absent;
  for (const int rank : group_.view().WorldRanks()) {
    const Replica* replica = replicas_[rank];
    if (replica == nullptr || replica->recent.empty() ||
        !call_.Concerns(MemberOf(rank))) {
      continue;
    }
    RecentCalls& recent =
        ranks.emplace_back(RecentCalls{MemberOf(rank), IsAbsent(rank)});
    for (const std::string& call :
         absl::MakeSpan(replica->recent).subspan(0, kRecentCalls))
      recent.calls.push_back(FromPeer(call));
    if (recent.at_fault) {
      last_calls_of_absent.insert(recent.calls.back());
    } else {
      calls_of_callers.insert(recent.calls.begin(), recent.calls.end());
    }
  }
  return std::ranges::includes(calls_of_callers, last_calls_of_absent)
             ? ""
             : SideBySide(ranks);
}

std::string StallDiagnosis::NameRanks(absl::Span<const int> ranks) const {
  return absl::StrCat(&group_ == &world_ ? "" : "world ", FormatRanks(ranks));
}

}  // namespace muster::collectives
