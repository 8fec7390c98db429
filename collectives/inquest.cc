#include "collectives/inquest.h"

#include <algorithm>
#include <limits>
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
             (slow->serial != warned_of_ || now >= next_warning_)) {
    warned_of_ = slow->serial;
    next_warning_ = now + kNextWarning;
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
    const int rank = roster_.local().first_rank + local;
    // A replica that stalls in one call holds up those behind it as well.
    const auto stalls = [&](const Call& call) {
      const auto& port = call.seats[local].port;
      return port != nullptr && port->Stalled(now);
    };
    const auto stalled = std::find_if(roll_call_.calls().begin(),
                                      roll_call_.calls().end(), stalls);
    if (stalled != roll_call_.calls().end()) {
      testimony.holdups.push_back(
          {rank, false,
           stalled->table[rank]->on_gpu
               ? "has made the call, but its CUDA stream has not got that far, "
                 "or it is frozen"
               : "has stopped passing its tensors, and may be frozen"});
    } else if (roll_call_.IsAbsent(local, inquiry.instance)) {
      // Such calls end at different times on different replicas, so others may
      // have gone on to the next.
      const auto earlier =
          std::find_if(roll_call_.calls().begin(), roll_call_.calls().end(),
                       [&](const Call& call) {
                         return (call.partner || call.missing_rows == 0) &&
                                call.seats[local].port != nullptr;
                       });
      const bool waits = earlier != roll_call_.calls().end();
      testimony.holdups.push_back(
          {rank, true,
           waits ? "has not made the call; it waits in " +
                       Title(*earlier->table[rank], earlier->instance)
                 : DescribeAbsence(activity_[local], now),
           waits});
    }
  }
  return testimony;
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

std::vector<Finding> Inquest::FindingsOf(const Call& call,
                                         const Case& closed) const {
  std::vector<Finding> findings;
  for (int rank = 0; rank < roster_.size(); ++rank) {
    const auto& testimony = closed.testimonies[roster_.members[rank].worker];
    if (!testimony || testimony->no_such_group) {
      if (!call.Concerns(rank)) continue;
      findings.push_back({rank, true,
                          testimony ? "has not made this subgroup"
                                    : "its worker does not answer"});
      continue;
    }
    const auto holdup = std::find_if(
        testimony->holdups.begin(), testimony->holdups.end(),
        [rank](const Testimony::Holdup& other) { return other.rank == rank; });
    if (holdup == testimony->holdups.end()) continue;
    // One who has arrived meanwhile is no longer absent. One who stalls holds
    // up whatever shares its lane, even another pair's call.
    if (holdup->absent &&
        (call.table[rank] != nullptr || !call.Concerns(rank))) {
      continue;
    }
    findings.push_back(
        {rank, !holdup->waits, Printable(holdup->text, kMaxReasonBytes)});
  }
  // Those who wait for others are at fault only if nobody else is.
  if (std::none_of(findings.begin(), findings.end(),
                   [](const Finding& finding) { return finding.at_fault; })) {
    for (Finding& finding : findings) finding.at_fault = true;
  }
  return findings;
}

}  // namespace muster::collectives
