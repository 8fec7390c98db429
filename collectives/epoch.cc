#include "collectives/epoch.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "collectives/fault.h"
#include "collectives/gpu/engine_choice.h"
#include "collectives/gpu/nccl_lane.h"
#include "collectives/inline_call.h"
#include "collectives/limits.h"
#include "collectives/mismatch.h"

namespace muster::collectives {

using Code = absl::StatusCode;

namespace {

Roster WithNccl(Roster roster, const Gpus* gpus) {
  roster.why_not_nccl = WhyNotNccl(roster);
  // No sound view says otherwise.
  if (roster.why_not_nccl.empty() && (gpus == nullptr || !gpus->nccl().ok())) {
    roster.why_not_nccl = "this worker has no NCCL";
  }
  return roster;
}

}  // namespace

Epoch::Epoch(Roster roster, Outbox& outbox, Journal& journal, Team& team,
             Gpus* gpus, LastErrors& last_errors, Inquest::Elsewhere elsewhere)
    : roster_(WithNccl(std::move(roster), gpus)),
      outbox_(outbox),
      journal_(journal),
      team_(team),
      gpus_(gpus),
      last_errors_(last_errors),
      roll_call_(roster_),
      activity_(roster_.local().ranks),
      left_(roster_.size()),
      inquest_(roster_, roll_call_, activity_, left_, std::move(elsewhere),
               outbox),
      departed_(roster_.num_workers()),
      exited_(roster_.num_workers()) {}

Epoch::~Epoch() = default;

void Epoch::Submit(int rank, Submission submission, absl::Time now) {
  const int local = rank - roster_.local().first_rank;
  if (roll_call_.unmatched(local) >= 2 * kMaxCallsInFlight) {
    Break(Blame(Code::kResourceExhausted, "Limit exceeded", {rank},
                "went on calling long after its calls were being refused"),
          now);
  }
  const bool pairwise = submission.descriptor.traits().pairwise;
  if (broken_ || !left_[rank].error.ok() || (!error_.ok() && !pairwise)) {
    error_told_ = true;
    return TurnAway(rank, submission, error_, now);
  }
  // A call that cannot go ahead still takes its turn, or this replica's later
  // calls would be matched with the wrong ones.
  if (absl::Status status = Admit(rank, submission); !status.ok()) {
    submission.descriptor = Refusing(submission.descriptor, status);
    submission.input.reset();
    if (roll_call_.load(local).calls >= kMaxCallsInFlight) {
      // With no room to wait in, the replica hears of it at once.
      const absl::Status error =
          Blame(status.code(), "Limit exceeded", {rank},
                absl::StrCat("was refused: ", status.message()));
      std::exchange(submission.port, nullptr)->Fail(error);
      // A Send or a Recv has no turn to leave behind, and its partner would
      // take the next one for it.
      if (pairwise) return Break(error, now);
    }
  }
  if (pairwise) return SubmitPair(rank, std::move(submission), now);

  Call& call = roll_call_.Enter(rank, std::move(submission), now);
  NoteActivity(rank, call, now);
  journal_.RecordWait(roster_.members[rank].world_rank, call.Waited(now));
  if (call.missing_seats > 0) return;

  Row row = roll_call_.Speak(call);
  row.latest = local;
  for (int worker = 0; worker < roster_.num_workers(); ++worker) {
    if (worker == roster_.self) continue;
    row.grant = LaneOf(call.instance).GrantTo(worker);
    Send(worker, row);
  }
  if (call.missing_rows == 0) Conclude(call, now);
}

void Epoch::NoteActivity(int rank, const Call& call, absl::Time now) {
  if (call.table[rank]->collective == Collective::kSubgroup) return;
  Activity& activity = activity_[rank - roster_.local().first_rank];
  activity = {activity.calls + 1, Caption(*call.table[rank], call.instance),
              now};
}

absl::Status Epoch::Admit(int rank, const Submission& submission) const {
  const RollCall::Load& load =
      roll_call_.load(rank - roster_.local().first_rank);
  if (load.calls >= kMaxCallsInFlight) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "it has ", kMaxCallsInFlight, " calls in flight, which is the limit"));
  }
  const Descriptor& descriptor = submission.descriptor;
  if (absl::Status status = Validate(descriptor, rank, roster_.size());
      !status.ok()) {
    return status;
  }
  if (submission.input &&
      submission.input->size() != InputBytesOf(descriptor)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the input has ", submission.input->size(),
        " bytes, but its dtype and shape make ", InputBytesOf(descriptor)));
  }
  if (load.bytes + submission.footprint() > kMaxBytesInFlight) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "its calls in flight would hold more than ", kMaxBytesInFlight >> 20,
        " MiB of the daemon's memory, which is the limit"));
  }
  return absl::OkStatus();
}

void Epoch::Conclude(Call& call, absl::Time now) {
  const absl::StatusOr<Agreement> agreement =
      Agree(roster_, call.instance, call.table, call.rides);
  if (!agreement.ok()) {
    FailCall(call, agreement.status(), now);
    roll_call_.Drop(call);
    return;
  }
  Plan plan = MakePlan(roster_, call.table, *agreement);
  const bool nccl = agreement->path == Path::kNccl && !plan.empty();
  call.engine = nccl ? Engine::kNccl : Engine::kCpu;
  call.agreed = now;
  if (!nccl && !plan.empty()) NoteHint(call);
  if (agreement->path != Path::kInline && !plan.empty()) {
    int rank = roster_.local().first_rank;
    for (const Call::Seat& seat : call.seats)
      seat.port->Begin(agreement->For(rank++));
    nccl ? MoveByNccl(call, std::move(plan)) : Move(call, std::move(plan));
    return;
  }
  if (agreement->For(0).verdict &&
      call.table[0]->collective == Collective::kCommit) {
    ++commits_;
  }
  std::optional<Bytes> output;
  End(call, Code::kOk, now, [&](int rank, Port& port) {
    const Outcome& outcome = agreement->For(rank);
    if (!output || agreement->outcomes.size() > 1) {
      output = RunInline(roster_, call, plan, rank, BytesOf(outcome.outputs));
    }
    port.Answer(outcome, *output);
  });
  roll_call_.Drop(call);
}

Lane& Epoch::LaneAt(int id) {
  return lanes_.try_emplace(id, id, roster_, outbox_, team_).first->second;
}

Lane* Epoch::SharedLane(int id, int worker) {
  const int workers = roster_.num_workers();
  const bool shared = id == kOrderedLane || id == kKeyedLane ||
                      id == kFirstPairLane + worker * workers + roster_.self ||
                      id == kFirstPairLane + roster_.self * workers + worker;
  return shared ? &LaneAt(id) : nullptr;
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
    LaneAt(kKeyedLane).Add(*next.call, std::move(next.plan));
    waiting->second.pop_front();
    if (waiting->second.empty()) unlaunched_.erase(waiting);
  }
}

bool Epoch::Advance(absl::Time now) {
  bool progressed = false;
  for (auto& [id, lane] : lanes_) {
    progressed |= lane.Advance(now);
    while (Call* call = lane.TakeFinished()) {
      End(*call, Code::kOk, now,
          [](int /*rank*/, Port& port) { port.Finish(); });
      roll_call_.Drop(*call);
    }
    if (const Lane::Violation violation = lane.violation();
        !violation.status.ok()) {
      Reject(violation.worker, violation.status.message(), now);
      return true;
    }
  }
  return (nccl_ != nullptr && AdvanceNccl(now)) || progressed;
}

void Epoch::Tick(absl::Time now) {
  if (absl::Status timeout = inquest_.Tick(now); !timeout.ok()) {
    Break(timeout, now);
  }
}

void Epoch::ExtendTimeouts(int rank, absl::Duration by) {
  for (Call& call : roll_call_.calls()) {
    call.seats[rank - roster_.local().first_rank].timeout += by;
  }
}

void Epoch::Cancel(int rank, const Port& port, absl::Time now) {
  for (const Call& call : roll_call_.calls()) {
    if (call.seats[rank - roster_.local().first_rank].port.get() != &port) {
      continue;
    }
    return BreakFor(
        rank, "cancelled " + Title(*call.table[rank], call.instance), now);
  }
}

void Epoch::Abort(int rank, absl::string_view reason, absl::Time now) {
  BreakFor(rank, "aborted: " + Printable(reason, kMaxReasonBytes), now);
}

void Epoch::BreakFor(int rank, absl::string_view deed, absl::Time now) {
  Break(Excuse(Blame(Code::kCancelled, "Abort", {rank}, deed),
               last_errors_.Of(roster_.members[rank].world_rank)),
        now);
}

absl::Status Epoch::Excuse(const absl::Status& error,
                           const absl::Status& cause) const {
  // A death in this group needs no further words.
  if (!disorder_.ok() && CauseOf(roster_, disorder_) == cause) return disorder_;
  return Following(roster_, error, cause);
}

void Epoch::Leave(int rank, absl::string_view how, absl::Time now) {
  if (!left_[rank].error.ok()) return;
  const int local = rank - roster_.local().first_rank;
  const Activity& activity = activity_[local];
  const auto unfinished = std::find_if(
      calls().begin(), calls().end(),
      [local](const Call& call) { return call.seats[local].port != nullptr; });
  const int world_rank = roster_.members[rank].world_rank;
  Departure departure{.rank = rank,
                      .orderly = last_errors_.LeavesInOrder(world_rank, how),
                      .cause = last_errors_.ReasonToLeave(world_rank, how)};
  if (unfinished != calls().end()) {
    departure.deed = absl::StrCat(
        how, " during ", Title(*unfinished->table[rank], unfinished->instance));
    Break(Excuse(Blame(Code::kUnavailable, "Peer lost", {rank}, departure.deed),
                 departure.cause),
          now);
  } else if (activity.calls == 0) {
    departure.deed = absl::StrCat(how, " before its first call");
  } else {
    departure.deed =
        absl::StrCat(how, " after its ", FormatOrdinal(activity.calls),
                     " call, ", activity.last.ToString());
  }
  Depart(departure, now);
  departure.error = broken_ ? breakage_ : error_;
  departure.broken = broken_;
  Broadcast(departure);
}

void Epoch::Depart(const Departure& departure, absl::Time now) {
  Exit& exit = left_[departure.rank];
  if (!exit.error.ok()) return;
  error_.Update(departure.error);
  // The death that it reacted to may not have been heard of here yet.
  if (!departure.orderly && !departure.cause.ok() &&
      departure.cause == CauseOf(roster_, departure.error)) {
    disorder_.Update(departure.error);
  }
  exit = {Excuse(Blame(Code::kUnavailable, "Peer lost", {departure.rank},
                       departure.deed),
                 departure.cause),
          departure.deed};
  if (!departure.orderly) disorder_.Update(exit.error);
  if (!disorder_.ok()) exit.error = disorder_;
  error_.Update(exit.error);
  const int worker = roster_.members[departure.rank].worker;
  departed_[worker] = true;
  for (auto next = roll_call_.calls().begin();
       next != roll_call_.calls().end();) {
    Call& call = *next++;
    if (call.partner) {
      FailIfForsaken(call, now);
    } else if (worker == roster_.self ? call.missing_seats > 0
                                      : !call.HasRow(roster_.workers[worker])) {
      error_told_ |= call.missing_seats < roster_.local().ranks;
      FailCall(call, error_, now);
    }
  }
}

// A departure follows all the frames of the replica's calls.
bool Epoch::has_exited(int worker) const {
  const auto first = left_.begin() + roster_.workers[worker].first_rank;
  return exited_[worker] ||
         std::none_of(first, first + roster_.workers[worker].ranks,
                      [](const Exit& exit) { return exit.error.ok(); });
}

void Epoch::LoseWorker(int worker_id, absl::string_view why, absl::Time now) {
  const int worker = roster_.FindWorker(worker_id);
  if (worker < 0 || has_exited(worker)) return;
  std::vector<int> ranks = roster_.RanksOn(worker);
  std::erase_if(ranks, [this](int rank) { return !left_[rank].error.ok(); });
  Break(Blame(Code::kUnavailable, "Peer lost", ranks,
              absl::StrCat("cannot be reached, as ",
                           roster_.workers[worker].task, " ", why)),
        now);
}

void Epoch::LoseLink(int worker_id, absl::string_view why, absl::Time now) {
  const int worker = roster_.FindWorker(worker_id);
  if (worker < 0 || has_exited(worker)) return;
  std::vector<int> ranks = roster_.RanksOn(std::min(worker, roster_.self));
  for (const int rank : roster_.RanksOn(std::max(worker, roster_.self))) {
    ranks.push_back(rank);
  }
  Break(Blame(Code::kUnavailable, "Link stalled", ranks,
              absl::StrCat("cannot reach each other, as ", why)),
        now);
}

void Epoch::Break(const absl::Status& error, absl::Time now) {
  if (broken_) return;
  Fail(error, now);
  Broadcast(collectives::Break{breakage_});
}

// Leaving in good order harms nobody. A death may have led to anything that
// follows, but a timeout has looked into its own cause, and a replica is not to
// blame for a collective that it has finished.
bool Epoch::Overrides(const absl::Status& error) const {
  const auto is_finished_there = [](const Call& call) {
    return !call.partner && std::any_of(call.seats.begin(), call.seats.end(),
                                        [](const Call::Seat& seat) {
                                          return seat.port != nullptr;
                                        });
  };
  return disorder_.ok() || absl::IsDeadlineExceeded(error) ||
         RanksAtFault(CauseOf(roster_, error)).empty() ||
         std::any_of(calls().begin(), calls().end(), is_finished_there);
}

void Epoch::Fail(const absl::Status& error, absl::Time now) {
  if (broken_) return;
  if (error_.ok() || !calls().empty()) outbox_.Log(error.message());
  breakage_ = error_told_ ? error_ : error;
  if (!error_told_) error_ = Overrides(error) ? error : disorder_;
  broken_ = true;
  nccl_.reset();
  matched_.clear();
  for (Call& call : roll_call_.calls()) FailCall(call, error_, now);
  lanes_.clear();
  unlaunched_.clear();
  mailroom_ = {};
  roll_call_.Clear();
}

void Epoch::Receive(int worker_id, Frame::Body body, absl::Time now) {
  const int worker = roster_.FindWorker(worker_id);
  if (broken_ || worker < 0 || worker == roster_.self) return;
  std::visit([&](auto& frame) { On(worker, std::move(frame), now); }, body);
}

void Epoch::On(int worker, Row row, absl::Time now) {
  if (departed_[worker]) return Reject(worker, "a row after its last", now);
  for (const auto& descriptor : row.descriptors) {
    if (descriptor->traits().pairwise)
      return Reject(worker, "a send as a row", now);
  }
  LaneOf(row.instance).ReceiveGrant(worker, row.grant);
  const int latest = roster_.workers[worker].first_rank + row.latest;
  const absl::StatusOr<Call*> call = roll_call_.Hear(worker, std::move(row));
  if (!call.ok()) return Reject(worker, call.status().message(), now);
  journal_.RecordWait(roster_.members[latest].world_rank, (*call)->Waited(now));
  if ((*call)->missing_rows == 0) Conclude(**call, now);
}

void Epoch::On(int worker, Segment segment, absl::Time now) {
  Lane* lane = SharedLane(segment.lane, worker);
  if (lane == nullptr) return Reject(worker, "an unknown lane", now);
  lane->Receive(worker, std::move(segment));
}

void Epoch::On(int worker, const Grant& grant, absl::Time now) {
  Lane* lane = SharedLane(grant.lane, worker);
  if (lane == nullptr) return Reject(worker, "an unknown lane", now);
  lane->ReceiveGrant(worker, grant.limit);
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
  if (!IsOn(worker, departure.rank)) {
    return Reject(worker, "the departure of another's replica", now);
  }
  // The Break that went before it may have been lost with its link.
  if (departure.broken && !departure.error.ok()) Fail(departure.error, now);
  Depart(departure, now);
  if (departure.broken) Fail(error_, now);
}

void Epoch::On(int worker, const Farewell& /*farewell*/, absl::Time /*now*/) {
  exited_[worker] = departed_[worker];
}

void Epoch::On(int /*worker*/, const collectives::Break& broke,
               absl::Time now) {
  Fail(broke.error, now);
}

void Epoch::On(int worker, const Inquiry& inquiry, absl::Time now) {
  Send(worker, inquest_.Testify(inquiry, now));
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

void Epoch::End(Call& call, Code code, absl::Time now,
                absl::FunctionRef<void(int rank, Port&)> tell) {
  if (code == Code::kOk) ++completed_[static_cast<int>(call.engine)];
  for (int local = 0; local < roster_.local().ranks; ++local) {
    const std::shared_ptr<Port> port = roll_call_.Unseat(call, local);
    if (port == nullptr) continue;
    const int rank = roster_.local().first_rank + local;
    tell(rank, *port);
    if (code == Code::kOk) {
      last_errors_.NoteSuccess(roster_.members[rank].world_rank,
                               call.seats[local].arrived);
    }
    journal_.Record({roster_.group, roster_.epoch, rank,
                     Caption(*call.table[rank], call.instance),
                     call.seats[local].arrived, now, code, call.engine,
                     InputBytesOf(*call.table[rank]), roster_.key,
                     call.instance, call.agreed});
  }
}

void Epoch::FailCall(Call& call, const absl::Status& error, absl::Time now) {
  End(call, error.code(), now, [&](int rank, Port& port) {
    const Call::Seat& seat = call.seats[rank - roster_.local().first_rank];
    port.Fail(Tell(rank, call.table[rank]->collective, seat.asynchronous, error,
                   now));
  });
}

void Epoch::TurnAway(int rank, const Submission& submission,
                     const absl::Status& error, absl::Time now) {
  submission.TurnAway(Tell(rank, submission.descriptor.collective,
                           submission.asynchronous, error, now));
}

absl::Status Epoch::Tell(int rank, Collective collective, bool asynchronous,
                         const absl::Status& error, absl::Time now) {
  using Kind = LastErrors::Kind;
  const bool creation = collective == Collective::kSubgroup;
  const bool refused = creation && (absl::IsInvalidArgument(error) ||
                                    absl::IsResourceExhausted(error));
  const absl::Status cause = CauseOf(roster_, error);
  // Other errors leave the replica free to go on.
  if (absl::IsUnavailable(error) || (broken_ && !refused)) {
    Kind kind = broken_ || !disorder_.ok() ? Kind::kLoss : Kind::kLeaving;
    if (!absl::IsUnavailable(error)) kind = Kind::kGivenUp;
    last_errors_.Note(roster_.members[rank].world_rank, cause, kind,
                      asynchronous, now);
  }
  if (!creation || roster_.parent == nullptr) return error;
  // The replica has made that call on the parent.
  return Fault(error.code(), error.message(),
               roster_.parent->FromWorld(RanksAtFault(cause)));
}

void Epoch::Broadcast(const Frame::Body& body) {
  for (int worker = 0; worker < roster_.num_workers(); ++worker) {
    if (worker != roster_.self && !exited_[worker]) Send(worker, body);
  }
}

void Epoch::Send(int worker, Frame::Body body) {
  outbox_.Send(roster_.workers[worker].id,
               {roster_.key, roster_.epoch, std::move(body)});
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
