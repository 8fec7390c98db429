#include "collectives/inquest.h"

#include <algorithm>
#include <limits>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/fault.h"
#include "collectives/limits.h"

namespace muster::collectives {
namespace {

// How long peers have to answer. A timeout is owed within a second.
constexpr absl::Duration kHearing = absl::Milliseconds(500);

// A seat whose timeout has run out, or null.
const Call::Seat* OverdueSeat(const Call& call, absl::Time now) {
  for (const Call::Seat& seat : call.seats) {
    if (seat.port != nullptr &&
        (now - seat.arrived >= seat.timeout || seat.port->Overdue())) {
      return &seat;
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

}  // namespace

absl::Status Inquest::Tick(absl::Time now) {
  const Call* overdue = nullptr;
  const Call* slow = nullptr;
  for (const Call& call : roll_call_.calls()) {
    if (OverdueSeat(call, now) != nullptr) {
      overdue = &call;
      break;
    }
    if (slow == nullptr && call.Waited(now) >= kFirstWarning) slow = &call;
  }

  // A timeout does not wait for the hearing of a mere warning.
  const Call* current = case_ ? FindCall(case_->serial) : nullptr;
  if (overdue != nullptr) {
    if (current == nullptr || OverdueSeat(*current, now) == nullptr) {
      Open(*overdue, now);
    }
  } else if (current == nullptr && slow != nullptr &&
             now - warned_at_ >=
                 (slow->serial == warned_of_ ? kNextWarning : kFirstWarning)) {
    warned_of_ = slow->serial;
    warned_at_ = now;
    Open(*slow, now);
  }
  if (case_ && (case_->awaited == 0 || now >= case_->closes)) return Close(now);
  return absl::OkStatus();
}

absl::Status Inquest::Hear(int worker, Testimony testimony, absl::Time now) {
  if (!case_ || testimony.id != inquiries_ || case_->testimonies[worker]) {
    return absl::OkStatus();
  }
  case_->testimonies[worker] = std::move(testimony);
  return --case_->awaited == 0 ? Close(now) : absl::OkStatus();
}

Testimony Inquest::Testify(const Inquiry& inquiry, absl::Time now) const {
  Testimony testimony{.id = inquiry.id};
  for (int local = 0; local < roster_.local().ranks; ++local) {
    const int world_rank =
        roster_.members[roster_.local().first_rank + local].world_rank;
    std::optional<Holdup> holdup = StallOf(local, now);
    if (!holdup && roll_call_.IsAbsent(local, inquiry.instance)) {
      holdup = WaitOf(local, /*own_group=*/true);
      if (!holdup) holdup = elsewhere_(world_rank, now);
      if (!holdup) {
        holdup = {world_rank, true, DescribeAbsence(activity_[local], now)};
      } else if (holdup->absent) {
        holdup->text.insert(0, "has not made the call; ");
      }
    }
    if (holdup) testimony.holdups.push_back(*std::move(holdup));
  }
  return testimony;
}

std::optional<Inquest::Holdup> Inquest::TestifyElsewhere(int local,
                                                         absl::Time now) const {
  if (roll_call_.load(local).calls == 0) return std::nullopt;
  std::optional<Holdup> stall = StallOf(local, now);
  return stall ? stall : WaitOf(local, /*own_group=*/false);
}

// A replica that stalls in one call holds up those behind it as well.
std::optional<Inquest::Holdup> Inquest::StallOf(int local,
                                                absl::Time now) const {
  const int rank = roster_.local().first_rank + local;
  for (const Call& call : roll_call_.calls()) {
    const auto& port = call.seats[local].port;
    if (port == nullptr || !port->Stalled(now)) continue;
    return Holdup{
        roster_.members[rank].world_rank, false,
        call.table[rank]->on_gpu
            ? "has made the call, but its CUDA stream has not got that far, "
              "or it is frozen"
            : "has stopped passing its tensors, and may be frozen"};
  }
  return std::nullopt;
}

// Transfers, Sends and Recvs end at different times on different replicas, so
// others may have gone on to the next call.
std::optional<Inquest::Holdup> Inquest::WaitOf(int local,
                                               bool own_group) const {
  const int rank = roster_.local().first_rank + local;
  const Call* oldest = nullptr;
  std::set<int> awaited;
  for (const Call& call : roll_call_.calls()) {
    const bool in_roll_call = !call.partner && call.missing_rows > 0;
    if (call.seats[local].port == nullptr || (in_roll_call && own_group)) {
      continue;
    }
    if (oldest == nullptr) oldest = &call;
    if (call.missing_rows == 0 || call.partner == kAll) continue;
    if (call.partner) {
      awaited.insert(roster_.members[*call.partner].world_rank);
      continue;
    }
    for (int other = 0; other < roster_.size() && oldest == &call; ++other) {
      if (call.table[other] == nullptr)
        awaited.insert(roster_.members[other].world_rank);
    }
  }
  if (oldest == nullptr) return std::nullopt;
  return Holdup{roster_.members[rank].world_rank,
                true,
                DescribeWait(*oldest, rank, own_group),
                true,
                {awaited.begin(), awaited.end()}};
}

std::string Inquest::DescribeWait(const Call& call, int rank,
                                  bool own_group) const {
  const Descriptor& descriptor = *call.table[rank];
  if (descriptor.collective != Collective::kSubgroup) {
    return "it waits in " + (own_group
                                 ? Title(descriptor, call.instance)
                                 : Title(roster_, descriptor, call.instance));
  }
  std::vector<int> members;
  members.reserve(roster_.size());
  for (const Roster::Member& member : roster_.members)
    members.push_back(member.world_rank);
  return absl::StrCat("it waits to make the subgroup \"", roster_.group,
                      "\", with world ", FormatRanks(members));
}

const Call* Inquest::FindCall(int64_t serial) const {
  for (const Call& call : roll_call_.calls()) {
    if (call.serial == serial) return &call;
  }
  return nullptr;
}

void Inquest::Open(const Call& call, absl::Time now) {
  // Nobody has made a call of that number, so all say what they did last.
  const Instance kUnmade = {.number = std::numeric_limits<int64_t>::max()};
  const Inquiry inquiry = {++inquiries_,
                           call.partner ? kUnmade : call.instance};
  case_ = {.serial = call.serial, .closes = now + kHearing};
  case_->testimonies.resize(roster_.num_workers());
  for (int worker = 0; worker < roster_.num_workers(); ++worker) {
    if (worker == roster_.self) {
      case_->testimonies[worker] = Testify(inquiry, now);
    } else {
      ++case_->awaited;
      outbox_.Send(roster_.workers[worker].id,
                   {roster_.key, roster_.epoch, inquiry});
    }
  }
}

absl::Status Inquest::Close(absl::Time now) {
  const Case closed = *std::exchange(case_, std::nullopt);
  const Call* call = FindCall(closed.serial);
  if (call == nullptr) return absl::OkStatus();

  const std::vector<Finding> findings = FindingsOf(*call, closed);
  const std::string title =
      Title(roster_, call->AnyDescriptor(roster_), call->instance);
  if (const Call::Seat* seat = OverdueSeat(*call, now)) {
    return Report(
        absl::StatusCode::kDeadlineExceeded,
        absl::StrCat(
            "Timeout in ", title, " after ",
            FormatSeconds(std::min(seat->timeout, now - seat->arrived)),
            !findings.empty() ? "."
            : call->engine == Engine::kNccl
                ? ": no replica holds it up, but NCCL has not finished it."
                : ": no replica holds it up any more, but "
                  "it needed longer than that."),
        roster_, findings);
  }
  if (findings.empty()) return absl::OkStatus();  // Just a long transfer.
  const absl::Status warning =
      Report(absl::StatusCode::kDeadlineExceeded,
             absl::StrCat(title, " has waited ",
                          FormatSeconds(call->Waited(now)), " for:"),
             roster_, findings);
  outbox_.Log(warning.message());
  for (const Call::Seat& seat : call->seats) {
    if (seat.port != nullptr) seat.port->Warn(warning.message());
  }
  return absl::OkStatus();
}

std::vector<const Inquest::Holdup*> Inquest::HoldupsIn(
    const Case& closed) const {
  std::vector<const Holdup*> holdups(roster_.size());
  for (int worker = 0; worker < roster_.num_workers(); ++worker) {
    if (!closed.testimonies[worker]) continue;
    for (const Holdup& holdup : closed.testimonies[worker]->holdups) {
      for (const int rank : roster_.FromWorld({holdup.rank})) {
        if (roster_.members[rank].worker == worker) holdups[rank] = &holdup;
      }
    }
  }
  return holdups;
}

// Those whom the call needs, those whom they wait for, and so on. One that has
// left has either finished the call or failed it.
std::vector<bool> Inquest::AwaitedBy(
    const Call& call, const std::vector<const Holdup*>& holdups) const {
  std::vector<bool> awaited(roster_.size());
  std::vector<int> next;
  for (int rank = 0; rank < roster_.size(); ++rank) {
    if (call.Concerns(rank) && exits_[rank].error.ok()) next.push_back(rank);
  }
  while (!next.empty()) {
    const int rank = next.back();
    next.pop_back();
    if (awaited[rank]) continue;
    awaited[rank] = true;
    if (holdups[rank] == nullptr || call.table[rank] != nullptr) continue;
    for (const int other : roster_.FromWorld(holdups[rank]->waits_for))
      next.push_back(other);
  }
  return awaited;
}

std::vector<Finding> Inquest::FindingsOf(const Call& call,
                                         const Case& closed) const {
  const std::vector<const Holdup*> holdups = HoldupsIn(closed);
  const std::vector<bool> awaited = AwaitedBy(call, holdups);
  std::vector<Finding> findings;
  for (int rank = 0; rank < roster_.size(); ++rank) {
    const auto& testimony = closed.testimonies[roster_.members[rank].worker];
    const Holdup* holdup = holdups[rank];
    const std::string text =
        holdup != nullptr ? Printable(holdup->text, kMaxReasonBytes) : "";
    const bool at_fault = holdup == nullptr || !holdup->waits;
    if (holdup != nullptr && !holdup->absent) {
      // It holds up whatever shares its lane, even another pair's call.
      findings.push_back({rank, true, text});
    } else if (!awaited[rank]) {
      continue;
    } else if (!exits_[rank].error.ok()) {
      findings.push_back({rank, at_fault, exits_[rank].deed});
    } else if (!testimony) {
      findings.push_back({rank, true, "its worker does not answer"});
    } else if (testimony->no_such_group) {
      findings.push_back({rank, at_fault,
                          absl::StrCat("has not made this subgroup",
                                       text.empty() ? "" : "; ", text)});
    } else if (holdup != nullptr && call.table[rank] == nullptr) {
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
