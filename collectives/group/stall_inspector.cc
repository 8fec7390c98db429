#include "collectives/group/stall_inspector.h"

#include <algorithm>
#include <limits>
#include <set>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/limits.h"
#include "collectives/base/text.h"
#include "collectives/base/warning_timer.h"

namespace muster::collectives {
namespace {

// How long peers have to answer. A timeout is owed within a second.
constexpr absl::Duration kTimeToAnswer = absl::Milliseconds(500);

// Stands for a Send or a Recv in a query. Nobody has made a call of that
// number, so all say what they did last.
constexpr Instance kUnmade = {.number = std::numeric_limits<int64_t>::max()};

// A participant whose timeout has run out, or null. A replica may be slow to
// say that its delegate has finished, so there it keeps the time itself.
const Call::LocalParticipant* FindOverdue(const Call& call, absl::Time now) {
  const bool is_timed = call.engine != EngineKind::kDelegate;
  for (const Call::LocalParticipant& participant : call.participants) {
    if (participant.buffers != nullptr &&
        ((is_timed && now - participant.arrived >= participant.timeout) ||
         participant.buffers->Overdue())) {
      return &participant;
    }
  }
  return nullptr;
}

std::string DescribeAbsence(const Activity& activity, absl::Time now) {
  if (activity.calls == 0) return "has not made the call, or any other";
  return absl::StrCat("has not made the call; its last was ",
                      activity.last.ToString(), ", ",
                      FormatSeconds(now - activity.last_time), " ago");
}

// Completes "Timeout in ... after 5 s".
absl::string_view ExplainTimeout(const Call& call, bool names_anyone) {
  if (names_anyone) return ".";
  switch (call.engine) {
    case EngineKind::kNccl:
      return ": no replica holds it up, but NCCL has not finished it.";
    case EngineKind::kDelegate:
      return ": every rank has launched it, but the delegate has not "
             "finished it.";
    default:
      return ": no replica holds it up any more, but it needed longer than "
             "that.";
  }
}

absl::Status WithNoteOnWaiting(const absl::Status& timeout) {
  return Fault(
      timeout.code(),
      absl::StrCat(timeout.message(),
                   "\n  A blocking call, or a wait, returns only once the "
                   "other ranks have made the call. Under plain NCCL it "
                   "returns sooner; a program that counts on that must make "
                   "the call asynchronous, and wait later."),
      RanksAtFault(timeout));
}

}  // namespace

absl::Status StallInspector::Tick(absl::Time now) {
  const Call* overdue = nullptr;
  const Call* slow = nullptr;
  for (const Call& call : roll_call_.calls()) {
    if (FindOverdue(call, now) != nullptr) {
      overdue = &call;
      break;
    }
    if (slow == nullptr && call.Waited(now) >= kFirstWarning) slow = &call;
  }

  // A timeout does not wait for the answers that a mere warning needs.
  const Call* current = inspection_ ? FindCall(inspection_->serial) : nullptr;
  if (overdue != nullptr) {
    if (current == nullptr || FindOverdue(*current, now) == nullptr) {
      Open(*overdue, now);
    }
  } else if (current == nullptr && slow != nullptr &&
             now - warned_at_ >=
                 (slow->serial == warned_of_ ? kNextWarning : kFirstWarning)) {
    warned_of_ = slow->serial;
    warned_at_ = now;
    Open(*slow, now);
  }
  if (inspection_ && (inspection_->awaited == 0 || now >= inspection_->closes))
    return Close(now);
  return absl::OkStatus();
}

absl::Status StallInspector::OnReport(int worker, StallReport report,
                                      absl::Time now) {
  if (!inspection_ || report.id != queries_ || inspection_->reports[worker]) {
    return absl::OkStatus();
  }
  inspection_->reports[worker] = std::move(report);
  return --inspection_->awaited == 0 ? Close(now) : absl::OkStatus();
}

StallReport StallInspector::Answer(const StallQuery& query,
                                   absl::Time now) const {
  StallReport report{.id = query.id};
  for (int local = 0; local < view_.local().ranks; ++local) {
    const WorldRank world_rank = view_.ToWorld(view_.RankOfLocal(local));
    std::optional<StalledRank> stalled = StallOf(local, now);
    if (!stalled) stalled = LaunchOwedBy(local, query.instance);
    if (!stalled && roll_call_.IsAbsent(local, query.instance)) {
      stalled = WaitOf(local, /*own_group=*/true);
      if (!stalled) stalled = elsewhere_(world_rank, now);
      if (!stalled) {
        stalled = {world_rank, true,
                   DescribeAbsence(roll_call_.activity(local), now)};
      } else if (stalled->absent) {
        stalled->text.insert(0, "has not made the call; ");
      }
    }
    if (stalled) report.stalled_ranks.push_back(*std::move(stalled));
  }
  return report;
}

std::optional<StallInspector::StalledRank> StallInspector::ExplainBusy(
    int local, absl::Time now) const {
  if (roll_call_.load(local).calls == 0) return std::nullopt;
  std::optional<StalledRank> stall = StallOf(local, now);
  return stall ? stall : WaitOf(local, /*own_group=*/false);
}

// A replica that stalls in one call holds up those behind it as well.
std::optional<StallInspector::StalledRank> StallInspector::StallOf(
    int local, absl::Time now) const {
  const int rank = view_.RankOfLocal(local);
  for (const Call& call : roll_call_.calls()) {
    const auto& buffers = call.participants[local].buffers;
    if (buffers == nullptr) continue;
    if (call.engine == EngineKind::kDelegate && watchers_.IsFrozen(local)) {
      return StalledRank{
          view_.ToWorld(rank), false,
          absl::StrCat("has made ", Title(*call.table[rank], call.instance),
                       buffers->progress() == Progress::kNone
                           ? ", but has not launched it, and is frozen"
                           : ", but is frozen")};
    }
    if (!buffers->Stalled(now)) continue;
    return StalledRank{
        view_.ToWorld(rank), false,
        call.table[rank]->on_gpu
            ? "has made the call, but its CUDA stream has not got that far, "
              "or it is frozen"
            : "has stopped passing its tensors, and may be frozen"};
  }
  return std::nullopt;
}

// A host runs ahead of its GPU, so a later call that it has yet to launch may
// be held up by this one.
std::optional<StallInspector::StalledRank> StallInspector::LaunchOwedBy(
    int local, const Instance& instance) const {
  for (const Call& call : roll_call_.calls()) {
    const auto& buffers = call.participants[local].buffers;
    if (buffers != nullptr && call.engine == EngineKind::kDelegate &&
        buffers->progress() == Progress::kNone &&
        instance == (call.partner ? kUnmade : call.instance)) {
      return StalledRank{view_.ToWorld(view_.RankOfLocal(local)), false,
                         "has made the call, but has not launched it"};
    }
  }
  return std::nullopt;
}

// Transfers, Sends and Recvs end at different times on different replicas, so
// others may have gone on to the next call.
std::optional<StallInspector::StalledRank> StallInspector::WaitOf(
    int local, bool own_group) const {
  const int rank = view_.RankOfLocal(local);
  const Call* oldest = nullptr;
  std::set<int> awaited;
  for (const Call& call : roll_call_.calls()) {
    const bool in_roll_call = !call.partner && call.missing_rows > 0;
    if (call.participants[local].buffers == nullptr ||
        (in_roll_call && own_group)) {
      continue;
    }
    if (oldest == nullptr) oldest = &call;
    if (call.missing_rows == 0 || call.partner == kAll) continue;
    if (call.partner) {
      awaited.insert(ToInt(view_.ToWorld(*call.partner)));
      continue;
    }
    for (int other = 0; other < view_.size() && oldest == &call; ++other) {
      if (call.table[other] == nullptr)
        awaited.insert(ToInt(view_.ToWorld(other)));
    }
  }
  if (oldest == nullptr) return std::nullopt;
  return StalledRank{view_.ToWorld(rank),
                     true,
                     DescribeWait(*oldest, rank, own_group),
                     true,
                     {awaited.begin(), awaited.end()}};
}

std::string StallInspector::DescribeWait(const Call& call, int rank,
                                         bool own_group) const {
  const Descriptor& descriptor = *call.table[rank];
  if (descriptor.collective != Collective::kSubgroup) {
    return "it waits in " + (own_group
                                 ? Title(descriptor, call.instance)
                                 : Title(view_, descriptor, call.instance));
  }
  return absl::StrCat("it waits to make the subgroup \"", view_.name,
                      "\", with world ", FormatRanks(view_.WorldRanks()));
}

const Call* StallInspector::FindCall(int64_t serial) const {
  for (const Call& call : roll_call_.calls()) {
    if (call.serial == serial) return &call;
  }
  return nullptr;
}

void StallInspector::Open(const Call& call, absl::Time now) {
  const StallQuery query = {++queries_, call.partner ? kUnmade : call.instance};
  inspection_ = {.serial = call.serial, .closes = now + kTimeToAnswer};
  inspection_->reports.resize(view_.num_workers());
  for (int worker = 0; worker < view_.num_workers(); ++worker) {
    if (worker == view_.self) {
      inspection_->reports[worker] = Answer(query, now);
    } else {
      ++inspection_->awaited;
      outbox_.SendInGroup(view_, worker, query);
    }
  }
}

absl::Status StallInspector::Close(absl::Time now) {
  const Inspection closed = *std::exchange(inspection_, std::nullopt);
  const Call* call = FindCall(closed.serial);
  if (call == nullptr) return absl::OkStatus();

  const std::vector<Finding> findings = FindingsOf(*call, closed);
  const std::string title =
      Title(view_, call->AnyDescriptor(view_), call->instance);
  if (const Call::LocalParticipant* participant = FindOverdue(*call, now)) {
    const absl::Status timeout = ErrorWithFindings(
        absl::StatusCode::kDeadlineExceeded,
        absl::StrCat("Timeout in ", title, " after ",
                     FormatSeconds(std::min(participant->timeout,
                                            now - participant->arrived)),
                     ExplainTimeout(*call, !findings.empty())),
        view_, findings);
    return call->missing_rows > 0 && call->AnyDescriptor(view_).check_only
               ? WithNoteOnWaiting(timeout)
               : timeout;
  }
  if (findings.empty()) return absl::OkStatus();  // Just a long transfer.
  const absl::Status warning =
      ErrorWithFindings(absl::StatusCode::kDeadlineExceeded,
                        absl::StrCat(title, " has waited ",
                                     FormatSeconds(call->Waited(now)), " for:"),
                        view_, findings);
  outbox_.Log(warning.message());
  for (const Call::LocalParticipant& participant : call->participants) {
    if (participant.buffers != nullptr)
      participant.buffers->Warn(warning.message());
  }
  return absl::OkStatus();
}

std::vector<const StallInspector::StalledRank*> StallInspector::StalledRanksIn(
    const Inspection& closed) const {
  std::vector<const StalledRank*> stalled_ranks(view_.size());
  for (int worker = 0; worker < view_.num_workers(); ++worker) {
    if (!closed.reports[worker]) continue;
    for (const StalledRank& stalled : closed.reports[worker]->stalled_ranks) {
      const int rank = view_.FromWorld(stalled.rank);
      if (view_.IsOn(worker, rank)) stalled_ranks[rank] = &stalled;
    }
  }
  return stalled_ranks;
}

// Those whom the call needs, those whom they wait for, and so on. One that has
// left has either finished the call or failed it.
std::vector<bool> StallInspector::AwaitedBy(
    const Call& call,
    const std::vector<const StalledRank*>& stalled_ranks) const {
  std::vector<bool> awaited(view_.size());
  std::vector<int> next;
  for (int rank = 0; rank < view_.size(); ++rank) {
    if (call.Concerns(rank) && departures_.Find(rank) == nullptr)
      next.push_back(rank);
  }
  while (!next.empty()) {
    const int rank = next.back();
    next.pop_back();
    if (awaited[rank]) continue;
    awaited[rank] = true;
    if (stalled_ranks[rank] == nullptr || call.table[rank] != nullptr) continue;
    for (const int other : view_.MembersAmong(stalled_ranks[rank]->waits_for))
      next.push_back(other);
  }
  return awaited;
}

std::vector<Finding> StallInspector::FindingsOf(
    const Call& call, const Inspection& closed) const {
  const std::vector<const StalledRank*> stalled_ranks = StalledRanksIn(closed);
  const std::vector<bool> awaited = AwaitedBy(call, stalled_ranks);
  std::vector<Finding> findings;
  for (int rank = 0; rank < view_.size(); ++rank) {
    const auto& report = closed.reports[view_.members[rank].worker];
    const StalledRank* stalled = stalled_ranks[rank];
    const std::string text =
        stalled != nullptr ? Printable(stalled->text, kMaxReasonBytes) : "";
    const bool at_fault = stalled == nullptr || !stalled->waits;
    if (stalled != nullptr && !stalled->absent) {
      // It holds up whatever shares its pipeline, even another pair's call.
      findings.push_back({rank, true, text});
    } else if (!awaited[rank]) {
      continue;
    } else if (const auto* left = departures_.Find(rank)) {
      findings.push_back({rank, at_fault, left->event});
    } else if (!report) {
      findings.push_back({rank, true, "its worker does not answer"});
    } else if (report->no_such_group) {
      findings.push_back({rank, at_fault,
                          absl::StrCat("has not made this subgroup",
                                       text.empty() ? "" : "; ", text)});
    } else if (stalled != nullptr && call.table[rank] == nullptr) {
      // One who has arrived meanwhile is no longer absent.
      findings.push_back({rank, at_fault, text});
    }
  }
  // Those who wait for others are at fault only if nobody else is.
  if (std::none_of(findings.begin(), findings.end(),
                   [](const Finding& finding) { return finding.at_fault; })) {
    for (Finding& finding : findings)
      finding.at_fault = call.Concerns(finding.rank);
  }
  return findings;
}

}  // namespace muster::collectives
