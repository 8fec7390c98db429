#include "collectives/group/stall_inspector.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/agreement/mismatch.h"
#include "collectives/base/text.h"
#include "collectives/base/warning_timer.h"

namespace muster::collectives {
namespace {

// How long peers have to answer. A timeout is owed within a second.
constexpr absl::Duration kTimeToAnswer = absl::Milliseconds(500);
static_assert(kTimeToAnswer > kStackPatience);

constexpr absl::string_view kNoteOnWaiting =
    "\n  A blocking call, or a wait, returns only once the other ranks have "
    "made the call. Under plain NCCL it returns sooner; a program that counts "
    "on that must make the call asynchronous, and wait later.";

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

}  // namespace

absl::Status StallInspector::Tick(absl::Time now) {
  const Call* overdue = nullptr;
  const Call* slow = nullptr;
  for (const Call& call : group_.calls()) {
    if (FindOverdue(call, now) != nullptr) {
      overdue = &call;
      break;
    }
    if (slow == nullptr && call.Waited(now) >= kFirstWarning) slow = &call;
  }

  // A timeout does not wait for the answers that a mere warning needs.
  const Call* current = FindCall();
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
  if (!inspection_) return absl::OkStatus();
  return Close(now - inspection_->opened >= kTimeToAnswer, now);
}

absl::Status StallInspector::OnReport(WorkerId from, StallReport report,
                                      absl::Time now) {
  const int worker = world_.view().FindWorker(from);
  if (!inspection_ || report.id != queries_ || worker < 0 ||
      inspection_->reports[worker]) {
    return absl::OkStatus();
  }
  inspection_->reports[worker] = {std::move(report), now - inspection_->opened};
  // Reports from outside the group are looked at in the next tick.
  const bool is_last_member = group_.view().FindWorker(from) >= 0 &&
                              --inspection_->members_awaited == 0;
  return is_last_member ? Close(/*must=*/false, now) : absl::OkStatus();
}

const Call* StallInspector::FindCall() const {
  if (!inspection_) return nullptr;
  for (const Call& call : group_.calls()) {
    if (call.serial == inspection_->serial) return &call;
  }
  return nullptr;
}

void StallInspector::Open(const Call& call, absl::Time now) {
  const GroupView& world = world_.view();
  const uint64_t key = group_.view().key;
  const StallQuery query = {++queries_,
                            call.partner ? StallQuery::kUnmade : call.instance,
                            group_.exchange().relayed()};
  inspection_ = {.serial = call.serial,
                 .opened = now,
                 .members_awaited = group_.view().num_workers()};
  inspection_->reports.resize(world.num_workers());
  for (int worker = 0; worker < world.num_workers(); ++worker) {
    const WorkerId id = world.workers[worker].id;
    if (worker == world.self) {
      own_reporter_.Ask(id, key, query, now);
    } else if (!world_.departures().AllOn(worker)) {
      outbox_.Send(id, {key, world.epoch, query});
    }
  }
}

absl::Status StallInspector::Close(bool must, absl::Time now) {
  absl::Status status;
  if (const Call* call = FindCall()) {
    const StallDiagnosis diagnosis(world_, group_, *call, inspection_->reports);
    if (diagnosis.lacks_report() && !must) return absl::OkStatus();
    status = Conclude(*call, diagnosis, now);
  }
  inspection_.reset();
  return status;
}

absl::Status StallInspector::Conclude(const Call& call,
                                      const StallDiagnosis& diagnosis,
                                      absl::Time now) const {
  const Descriptor& descriptor = call.AnyDescriptor(group_.view());
  const std::string title = Title(group_.view(), descriptor, call.instance);
  if (const Call::LocalParticipant* participant = FindOverdue(call, now)) {
    return diagnosis.ToError(
        absl::StrCat("Timeout in ", title, " after ",
                     FormatSeconds(std::min(participant->timeout,
                                            now - participant->arrived)),
                     ExplainTimeout(call, diagnosis.names_anyone())),
        call.missing_rows > 0 && descriptor.check_only ? kNoteOnWaiting : "");
  }
  if (!diagnosis.names_anyone()) return absl::OkStatus();  // A long transfer.
  const absl::Status warning =
      diagnosis.ToError(absl::StrCat(title, " has waited ",
                                     FormatSeconds(call.Waited(now)), " for:"),
                        "");
  outbox_.Log(warning.message());
  for (const Call::LocalParticipant& participant : call.participants) {
    if (participant.buffers != nullptr)
      participant.buffers->Warn(warning.message());
  }
  return absl::OkStatus();
}

}  // namespace muster::collectives
