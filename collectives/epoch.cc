#include "collectives/epoch.h"

#include <memory>
#include <string>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "collectives/fault.h"
#include "collectives/inline_call.h"
#include "collectives/limits.h"
#include "collectives/mismatch.h"

namespace muster::collectives {

using Code = absl::StatusCode;

Epoch::Epoch(Roster roster, Outbox& outbox, Journal& journal)
    : roster_(std::move(roster)),
      outbox_(outbox),
      journal_(journal),
      roll_call_(roster_),
      activity_(roster_.local().ranks),
      inquest_(roster_, roll_call_, activity_, outbox),
      departed_(roster_.num_workers()),
      exited_(roster_.num_workers()) {
  lanes_.emplace_back(kOrderedLane, roster_, outbox);
  lanes_.emplace_back(kKeyedLane, roster_, outbox);
}

void Epoch::Submit(int rank, Submission submission, absl::Time now) {
  const int local = rank - roster_.local().first_rank;
  if (roll_call_.unmatched(local) >= 2 * kMaxCallsInFlight) {
    Break(Blame(Code::kResourceExhausted, "Limit exceeded", {rank},
                "went on calling long after its calls were being refused"),
          now);
  }
  if (!error_.ok()) {
    error_told_ = true;
    submission.TurnAway(error_);
    return;
  }
  // A call that cannot go ahead still takes its turn, or this replica's later
  // calls would be matched with the wrong ones.
  if (absl::Status status = Admit(rank, submission); !status.ok()) {
    submission.descriptor = Refusing(submission.descriptor, status);
    submission.input.reset();
    if (roll_call_.load(local).calls >= kMaxCallsInFlight) {
      // With no room to wait in, the replica hears of it at once.
      std::exchange(submission.port, nullptr)
          ->Fail(Blame(status.code(), "Limit exceeded", {rank},
                       absl::StrCat("was refused: ", status.message())));
    }
  }

  Call& call = roll_call_.Enter(rank, std::move(submission), now);
  activity_[local] = {activity_[local].calls + 1,
                      Caption(*call.table[rank], call.instance), now};
  if (call.missing_seats > 0) return;
  Row row = roll_call_.Speak(call);
  for (int worker = 0; worker < roster_.num_workers(); ++worker) {
    if (worker == roster_.self) continue;
    row.grant = LaneOf(call.instance).GrantTo(worker);
    outbox_.Send(roster_.workers[worker].id, {roster_.key, roster_.epoch, row});
  }
  if (call.missing_rows == 0) Conclude(call, now);
}

absl::Status Epoch::Admit(int rank, const Submission& submission) const {
  const RollCall::Load& load =
      roll_call_.load(rank - roster_.local().first_rank);
  if (load.calls >= kMaxCallsInFlight) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "it has ", kMaxCallsInFlight, " calls in flight, which is the limit"));
  }
  const Descriptor& descriptor = submission.descriptor;
  if (absl::Status status = Validate(descriptor); !status.ok()) return status;
  if (submission.input &&
      submission.input->size() != BytesOf(descriptor.inputs)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the input has ", submission.input->size(),
        " bytes, but its dtype and shape make ", BytesOf(descriptor.inputs)));
  }
  if (load.bytes + submission.footprint() > kMaxBytesInFlight) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "its calls in flight would hold more than ", kMaxBytesInFlight >> 20,
        " MiB of the daemon's memory, which is the limit"));
  }
  return absl::OkStatus();
}

void Epoch::Conclude(Call& call, absl::Time now) {
  const absl::StatusOr<Outcome> outcome =
      Agree(roster_, call.instance, call.table);
  if (!outcome.ok()) {
    FailCall(call, outcome.status(), now);
    roll_call_.Drop(call);
    return;
  }
  // A replica that asks for a ring or for padding gets it at any size.
  const Descriptor& agreed = *call.table[0];
  const Path path = call.rides && agreed.hint != Hint::kRing && !agreed.padded
                        ? Path::kInline
                        : Path::kLane;
  Plan plan = MakePlan(roster_, call.table, *outcome, path);
  if (path == Path::kLane && !plan.empty()) {
    for (const Call::Seat& seat : call.seats) seat.port->Begin(*outcome);
    Move(call, std::move(plan));
    return;
  }
  const Bytes output =
      RunInline(roster_, call, plan, BytesOf(outcome->outputs));
  if (outcome->verdict) ++commits_;
  End(call, Code::kOk, now, [&](Port& port) { port.Answer(*outcome, output); });
  roll_call_.Drop(call);
}

void Epoch::Move(Call& call, Plan plan) {
  if (!call.instance.key || roster_.self == 0) {
    if (call.instance.key) Broadcast(Launch{*call.instance.key});
    LaneOf(call.instance).Add(call, std::move(plan));
  } else {
    unlaunched_[*call.instance.key].push_back({&call, std::move(plan)});
    LaunchKeyed();
  }
}

void Epoch::LaunchKeyed() {
  for (; !launches_.empty(); launches_.pop_front()) {
    const auto waiting = unlaunched_.find(launches_.front());
    if (waiting == unlaunched_.end()) return;
    Planned& next = waiting->second.front();
    lanes_[kKeyedLane].Add(*next.call, std::move(next.plan));
    waiting->second.pop_front();
    if (waiting->second.empty()) unlaunched_.erase(waiting);
  }
}

bool Epoch::Advance(absl::Time now) {
  bool progressed = false;
  for (Lane& lane : lanes_) {
    progressed |= lane.Advance();
    while (Call* call = lane.TakeFinished()) {
      End(*call, Code::kOk, now, [](Port& port) { port.Finish(); });
      roll_call_.Drop(*call);
    }
    if (const Lane::Violation violation = lane.violation();
        !violation.status.ok()) {
      Reject(violation.worker, violation.status.message(), now);
      return true;
    }
  }
  return progressed;
}

void Epoch::Tick(absl::Time now) {
  if (absl::Status timeout = inquest_.Tick(now); !timeout.ok()) {
    Break(timeout, now);
  }
}

void Epoch::Cancel(int rank, const Port& port, absl::Time now) {
  for (const Call& call : roll_call_.calls()) {
    if (call.seats[rank - roster_.local().first_rank].port.get() != &port) {
      continue;
    }
    Break(Blame(Code::kCancelled, "Abort", {rank},
                "cancelled " + Title(*call.table[rank], call.instance)),
          now);
    return;
  }
}

void Epoch::Abort(int rank, absl::string_view reason, absl::Time now) {
  Break(Blame(Code::kCancelled, "Abort", {rank},
              "aborted: " + Printable(reason, kMaxReasonBytes)),
        now);
}

void Epoch::Leave(int rank, absl::string_view how, absl::Time now) {
  const int local = rank - roster_.local().first_rank;
  for (const Call& call : roll_call_.calls()) {
    if (call.seats[local].port == nullptr) continue;
    Break(Blame(Code::kUnavailable, "Peer lost", {rank},
                absl::StrCat(how, " during ",
                             Title(*call.table[rank], call.instance))),
          now);
    return;
  }
  if (broken_ || departed_[roster_.self]) return;
  const Activity& activity = activity_[local];
  const absl::Status error = Blame(
      Code::kUnavailable, "Peer lost", {rank},
      activity.calls == 0
          ? absl::StrCat(how, " before its first call")
          : absl::StrCat(how, " after its ", FormatOrdinal(activity.calls),
                         " call, ", activity.last.ToString()));
  Depart(roster_.self, error, now);
  Broadcast(Departure{error_});
}

void Epoch::Depart(int worker, const absl::Status& error, absl::Time now) {
  departed_[worker] = true;
  error_.Update(error);
  for (Call& call : roll_call_.calls()) {
    const bool spoke = worker == roster_.self
                           ? call.missing_seats == 0
                           : call.HasRow(roster_.workers[worker]);
    if (spoke) continue;
    error_told_ |= call.missing_seats < roster_.local().ranks;
    FailCall(call, error_, now);
  }
}

void Epoch::LoseWorker(int worker_id, absl::string_view why, absl::Time now) {
  const int worker = roster_.FindWorker(worker_id);
  if (worker < 0 || exited_[worker]) return;
  Break(Blame(Code::kUnavailable, "Peer lost", roster_.RanksOn(worker),
              absl::StrCat("cannot be reached, as ",
                           roster_.workers[worker].task, " ", why)),
        now);
}

void Epoch::Break(const absl::Status& error, absl::Time now) {
  if (broken_) return;
  Fail(error, now);
  Broadcast(collectives::Break{error_});
}

void Epoch::Fail(const absl::Status& error, absl::Time now) {
  if (broken_) return;
  if (error_.ok() || !calls().empty()) outbox_.Log(error.message());
  // A replica that left has finished the calls that are still here, so it is
  // not the one to blame for them.
  if (!error_told_) error_ = error;
  broken_ = true;
  for (Call& call : roll_call_.calls()) FailCall(call, error_, now);
  lanes_.clear();
  unlaunched_.clear();
  roll_call_.Clear();
}

void Epoch::Receive(int worker_id, Frame::Body body, absl::Time now) {
  const int worker = roster_.FindWorker(worker_id);
  if (broken_ || worker < 0 || worker == roster_.self) return;
  std::visit([&](auto& frame) { On(worker, std::move(frame), now); }, body);
}

void Epoch::On(int worker, Row row, absl::Time now) {
  if (departed_[worker]) return Reject(worker, "a row after its last", now);
  LaneOf(row.instance).ReceiveGrant(worker, row.grant);
  const absl::StatusOr<Call*> call = roll_call_.Hear(worker, std::move(row));
  if (!call.ok()) return Reject(worker, call.status().message(), now);
  if ((*call)->missing_rows == 0) Conclude(**call, now);
}

void Epoch::On(int worker, Segment segment, absl::Time now) {
  const auto lane = static_cast<size_t>(segment.lane);
  if (lane >= lanes_.size()) return Reject(worker, "an unknown lane", now);
  lanes_[lane].Receive(worker, std::move(segment));
}

void Epoch::On(int worker, const Grant& grant, absl::Time now) {
  const auto lane = static_cast<size_t>(grant.lane);
  if (lane >= lanes_.size()) return Reject(worker, "an unknown lane", now);
  lanes_[lane].ReceiveGrant(worker, grant.limit);
}

void Epoch::On(int worker, const Launch& launch, absl::Time now) {
  // Each launch is of a call that has this worker's row and has not ended here.
  if (worker != 0 || launches_.size() >= roll_call_.calls().size()) {
    return Reject(worker, "a launch of no call", now);
  }
  launches_.push_back(launch.key);
  LaunchKeyed();
}

void Epoch::On(int worker, const Departure& departure, absl::Time now) {
  Depart(worker, departure.error, now);
}

void Epoch::On(int worker, const Farewell& farewell, absl::Time now) {
  if (!farewell.error.ok()) return Fail(farewell.error, now);
  exited_[worker] = departed_[worker];
}

void Epoch::On(int /*worker*/, const collectives::Break& broke,
               absl::Time now) {
  Fail(broke.error, now);
}

void Epoch::On(int worker, const Inquiry& inquiry, absl::Time now) {
  outbox_.Send(roster_.workers[worker].id,
               {roster_.key, roster_.epoch, inquest_.Testify(inquiry, now)});
}

void Epoch::On(int worker, Testimony testimony, absl::Time now) {
  if (absl::Status timeout = inquest_.Hear(worker, std::move(testimony), now);
      !timeout.ok()) {
    Break(timeout, now);
  }
}

void Epoch::Reject(int worker, absl::string_view what, absl::Time now) {
  Break(Blame(Code::kUnavailable, "Peer lost", roster_.RanksOn(worker),
              absl::StrCat("cannot be trusted, as ",
                           roster_.workers[worker].task, " sent ", what)),
        now);
}

template <typename Tell>
void Epoch::End(Call& call, Code code, absl::Time now, Tell tell) {
  for (int local = 0; local < roster_.local().ranks; ++local) {
    const std::shared_ptr<Port> port = roll_call_.Unseat(call, local);
    if (port == nullptr) continue;
    tell(*port);
    const int rank = roster_.local().first_rank + local;
    journal_.Record({roster_.group, roster_.epoch, rank,
                     Caption(*call.table[rank], call.instance),
                     call.seats[local].arrived, now, code});
  }
}

void Epoch::FailCall(Call& call, const absl::Status& error, absl::Time now) {
  End(call, error.code(), now, [&](Port& port) { port.Fail(error); });
}

void Epoch::Broadcast(const Frame::Body& body) {
  for (int worker = 0; worker < roster_.num_workers(); ++worker) {
    if (worker == roster_.self || exited_[worker]) continue;
    outbox_.Send(roster_.workers[worker].id,
                 {roster_.key, roster_.epoch, body});
  }
}

absl::Status Epoch::Blame(Code code, absl::string_view what,
                          const std::vector<int>& ranks,
                          absl::string_view deed) const {
  return Fault(code,
               absl::StrCat(what, " in group \"", roster_.group,
                            "\": ", roster_.Describe(ranks), " ", deed, "."),
               ranks);
}

}  // namespace muster::collectives
