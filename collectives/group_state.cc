#include "collectives/group_state.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "collectives/fault.h"
#include "collectives/gpu/engine_choice.h"
#include "collectives/gpu/nccl_engine.h"
#include "collectives/inline_call.h"
#include "collectives/limits.h"
#include "collectives/mismatch.h"

namespace muster::collectives {

using Code = absl::StatusCode;

namespace {

GroupView WithNccl(GroupView view, const Gpus* gpus) {
  view.why_not_nccl = WhyNotNccl(view);
  // No sound view says otherwise.
  if (view.why_not_nccl.empty() && (gpus == nullptr || !gpus->nccl().ok())) {
    view.why_not_nccl = "this worker has no NCCL";
  }
  return view;
}

}  // namespace

GroupState::GroupState(GroupView view, Outbox& outbox, FlightRecorder& recorder,
                       ThreadPool& pool, Gpus* gpus, LastErrors& last_errors,
                       StallInspector::Elsewhere elsewhere)
    : view_(WithNccl(std::move(view), gpus)),
      outbox_(outbox),
      recorder_(recorder),
      pool_(pool),
      gpus_(gpus),
      last_errors_(last_errors),
      roll_call_(view_),
      activity_(view_.local().ranks),
      left_(view_.size()),
      stall_inspector_(view_, roll_call_, activity_, left_,
                       std::move(elsewhere), outbox),
      departed_(view_.num_workers()),
      exited_(view_.num_workers()) {}

GroupState::~GroupState() = default;

void GroupState::Submit(int rank, Submission submission, absl::Time now) {
  const int local = rank - view_.local().first_rank;
  if (roll_call_.unmatched(local) >= 2 * kMaxCallsInFlight) {
    Break(Blame(Code::kResourceExhausted, "Limit exceeded", {rank},
                "went on calling long after its calls were being refused"),
          now);
  }
  const bool point_to_point = submission.descriptor.traits().point_to_point;
  if (broken_ || !left_[rank].error.ok() || (!error_.ok() && !point_to_point)) {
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
      std::exchange(submission.buffers, nullptr)->Fail(error);
      // A Send or a Recv has no turn to leave behind, and its partner would
      // take the next one for it.
      if (point_to_point) return Break(error, now);
    }
  }
  if (point_to_point) return SubmitPair(rank, std::move(submission), now);

  Call& call = roll_call_.Enter(rank, std::move(submission), now);
  NoteActivity(rank, call, now);
  recorder_.RecordWait(view_.members[rank].world_rank, call.Waited(now));
  if (call.missing_locals > 0) return;

  Row row = roll_call_.MakeRow(call);
  row.latest = local;
  for (int worker = 0; worker < view_.num_workers(); ++worker) {
    if (worker == view_.self) continue;
    row.credit = PipelineOf(call.instance).CreditFor(worker);
    Send(worker, row);
  }
  if (call.missing_rows == 0) Conclude(call, now);
}

void GroupState::NoteActivity(int rank, const Call& call, absl::Time now) {
  if (call.table[rank]->collective == Collective::kSubgroup) return;
  Activity& activity = activity_[rank - view_.local().first_rank];
  activity = {activity.calls + 1, CallSummary(*call.table[rank], call.instance),
              now};
}

absl::Status GroupState::Admit(int rank, const Submission& submission) const {
  const RollCall::Load& load = roll_call_.load(rank - view_.local().first_rank);
  if (load.calls >= kMaxCallsInFlight) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "it has ", kMaxCallsInFlight, " calls in flight, which is the limit"));
  }
  const Descriptor& descriptor = submission.descriptor;
  if (absl::Status status = Validate(descriptor, rank, view_.size());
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

void GroupState::Conclude(Call& call, absl::Time now) {
  const absl::StatusOr<Agreement> agreement =
      Agree(view_, call.instance, call.table, call.is_inline);
  if (!agreement.ok()) {
    FailCall(call, agreement.status(), now);
    roll_call_.Drop(call);
    return;
  }
  Plan plan = MakePlan(view_, call.table, *agreement);
  const bool nccl = agreement->path == Path::kNccl && !plan.empty();
  call.engine = nccl ? EngineKind::kNccl : EngineKind::kCpu;
  call.agreed = now;
  if (!nccl && !plan.empty()) NoteHint(call);
  if (agreement->path != Path::kInline && !plan.empty()) {
    int rank = view_.local().first_rank;
    for (const Call::LocalParticipant& participant : call.participants)
      participant.buffers->Begin(agreement->For(rank++));
    nccl ? MoveByNccl(call, std::move(plan)) : Move(call, std::move(plan));
    return;
  }
  if (agreement->For(0).verdict &&
      call.table[0]->collective == Collective::kCommit) {
    ++commits_;
  }
  std::optional<Bytes> output;
  End(call, Code::kOk, now, [&](int rank, CallBuffers& buffers) {
    const Outcome& outcome = agreement->For(rank);
    if (!output || agreement->outcomes.size() > 1) {
      output = RunInline(view_, call, plan, rank, BytesOf(outcome.outputs));
    }
    buffers.Answer(outcome, *output);
  });
  roll_call_.Drop(call);
}

Pipeline& GroupState::PipelineAt(int id) {
  return pipelines_.try_emplace(id, id, view_, outbox_, pool_).first->second;
}

Pipeline* GroupState::SharedLane(int id, int worker) {
  const int workers = view_.num_workers();
  const bool shared = id == kOrderedLane || id == kKeyedLane ||
                      id == kFirstPairLane + worker * workers + view_.self ||
                      id == kFirstPairLane + view_.self * workers + worker;
  return shared ? &PipelineAt(id) : nullptr;
}

void GroupState::Move(Call& call, Plan plan) {
  if (!call.instance.key || view_.self == 0) {
    if (call.instance.key) Broadcast(NextKeyed{*call.instance.key});
    PipelineOf(call.instance).Add(call, std::move(plan));
  } else {
    unlaunched_[*call.instance.key].push_back({&call, std::move(plan)});
    LaunchKeyed();
  }
}

void GroupState::LaunchKeyed() {
  for (; !launches_.empty(); launches_.pop_front()) {
    const auto waiting = unlaunched_.find(launches_.front());
    if (waiting == unlaunched_.end()) return;
    Planned& next = waiting->second.front();
    PipelineAt(kKeyedLane).Add(*next.call, std::move(next.plan));
    waiting->second.pop_front();
    if (waiting->second.empty()) unlaunched_.erase(waiting);
  }
}

bool GroupState::Advance(absl::Time now) {
  bool progressed = false;
  for (auto& [id, pipeline] : pipelines_) {
    progressed |= pipeline.Advance(now);
    while (Call* call = pipeline.TakeFinished()) {
      End(*call, Code::kOk, now,
          [](int /*rank*/, CallBuffers& buffers) { buffers.Finish(); });
      roll_call_.Drop(*call);
    }
    if (const Pipeline::Violation violation = pipeline.violation();
        !violation.status.ok()) {
      Reject(violation.worker, violation.status.message(), now);
      return true;
    }
  }
  return (nccl_ != nullptr && AdvanceNccl(now)) || progressed;
}

void GroupState::Tick(absl::Time now) {
  if (absl::Status timeout = stall_inspector_.Tick(now); !timeout.ok()) {
    Break(timeout, now);
  }
}

void GroupState::ExtendTimeouts(int rank, absl::Duration by) {
  for (Call& call : roll_call_.calls()) {
    call.participants[rank - view_.local().first_rank].timeout += by;
  }
}

void GroupState::Cancel(int rank, const CallBuffers& buffers, absl::Time now) {
  for (const Call& call : roll_call_.calls()) {
    if (call.participants[rank - view_.local().first_rank].buffers.get() !=
        &buffers) {
      continue;
    }
    return BreakFor(
        rank, "cancelled " + Title(*call.table[rank], call.instance), now);
  }
}

void GroupState::Abort(int rank, absl::string_view reason, absl::Time now) {
  BreakFor(rank, "aborted: " + Printable(reason, kMaxReasonBytes), now);
}

void GroupState::BreakFor(int rank, absl::string_view event, absl::Time now) {
  Break(Excuse(Blame(Code::kCancelled, "Abort", {rank}, event),
               last_errors_.Of(view_.members[rank].world_rank)),
        now);
}

absl::Status GroupState::Excuse(const absl::Status& error,
                                const absl::Status& cause) const {
  // A death in this group needs no further words.
  if (!disorder_.ok() && CauseOf(view_, disorder_) == cause) return disorder_;
  return Following(view_, error, cause);
}

void GroupState::Leave(int rank, absl::string_view how, absl::Time now) {
  if (!left_[rank].error.ok()) return;
  const int local = rank - view_.local().first_rank;
  const Activity& activity = activity_[local];
  const auto unfinished =
      std::find_if(calls().begin(), calls().end(), [local](const Call& call) {
        return call.participants[local].buffers != nullptr;
      });
  const int world_rank = view_.members[rank].world_rank;
  Departure departure{.rank = rank,
                      .orderly = last_errors_.LeavesInOrder(world_rank, how),
                      .cause = last_errors_.ReasonToLeave(world_rank, how)};
  if (unfinished != calls().end()) {
    departure.event = absl::StrCat(
        how, " during ", Title(*unfinished->table[rank], unfinished->instance));
    Break(
        Excuse(Blame(Code::kUnavailable, "Peer lost", {rank}, departure.event),
               departure.cause),
        now);
  } else if (activity.calls == 0) {
    departure.event = absl::StrCat(how, " before its first call");
  } else {
    departure.event =
        absl::StrCat(how, " after its ", FormatOrdinal(activity.calls),
                     " call, ", activity.last.ToString());
  }
  Depart(departure, now);
  departure.error = broken_ ? breakage_ : error_;
  departure.broken = broken_;
  Broadcast(departure);
}

void GroupState::Depart(const Departure& departure, absl::Time now) {
  Exit& exit = left_[departure.rank];
  if (!exit.error.ok()) return;
  error_.Update(departure.error);
  // The death that it reacted to may not have been heard of here yet.
  if (!departure.orderly && !departure.cause.ok() &&
      departure.cause == CauseOf(view_, departure.error)) {
    disorder_.Update(departure.error);
  }
  exit = {Excuse(Blame(Code::kUnavailable, "Peer lost", {departure.rank},
                       departure.event),
                 departure.cause),
          departure.event};
  if (!departure.orderly) disorder_.Update(exit.error);
  if (!disorder_.ok()) exit.error = disorder_;
  error_.Update(exit.error);
  const int worker = view_.members[departure.rank].worker;
  departed_[worker] = true;
  for (auto next = roll_call_.calls().begin();
       next != roll_call_.calls().end();) {
    Call& call = *next++;
    if (call.partner) {
      FailIfForsaken(call, now);
    } else if (worker == view_.self ? call.missing_locals > 0
                                    : !call.HasRow(view_.workers[worker])) {
      error_told_ |= call.missing_locals < view_.local().ranks;
      FailCall(call, error_, now);
    }
  }
}

// A departure follows all the frames of the replica's calls.
bool GroupState::has_exited(int worker) const {
  const auto first = left_.begin() + view_.workers[worker].first_rank;
  return exited_[worker] ||
         std::none_of(first, first + view_.workers[worker].ranks,
                      [](const Exit& exit) { return exit.error.ok(); });
}

void GroupState::LoseWorker(int worker_id, absl::string_view why,
                            absl::Time now) {
  const int worker = view_.FindWorker(worker_id);
  if (worker < 0 || has_exited(worker)) return;
  std::vector<int> ranks = view_.RanksOn(worker);
  std::erase_if(ranks, [this](int rank) { return !left_[rank].error.ok(); });
  Break(Blame(Code::kUnavailable, "Peer lost", ranks,
              absl::StrCat("cannot be reached, as ", view_.workers[worker].task,
                           " ", why)),
        now);
}

void GroupState::LoseLink(int worker_id, absl::string_view why,
                          absl::Time now) {
  const int worker = view_.FindWorker(worker_id);
  if (worker < 0 || has_exited(worker)) return;
  std::vector<int> ranks = view_.RanksOn(std::min(worker, view_.self));
  for (const int rank : view_.RanksOn(std::max(worker, view_.self))) {
    ranks.push_back(rank);
  }
  Break(Blame(Code::kUnavailable, "Link stalled", ranks,
              absl::StrCat("cannot reach each other, as ", why)),
        now);
}

void GroupState::Break(const absl::Status& error, absl::Time now) {
  if (broken_) return;
  Fail(error, now);
  Broadcast(collectives::Break{breakage_});
}

// Leaving in good order harms nobody. A death may have led to anything that
// follows, but a timeout has looked into its own cause, and a replica is not to
// blame for a collective that it has finished.
bool GroupState::Overrides(const absl::Status& error) const {
  const auto is_finished_there = [](const Call& call) {
    return !call.partner &&
           std::any_of(call.participants.begin(), call.participants.end(),
                       [](const Call::LocalParticipant& participant) {
                         return participant.buffers != nullptr;
                       });
  };
  return disorder_.ok() || absl::IsDeadlineExceeded(error) ||
         RanksAtFault(CauseOf(view_, error)).empty() ||
         std::any_of(calls().begin(), calls().end(), is_finished_there);
}

void GroupState::Fail(const absl::Status& error, absl::Time now) {
  if (broken_) return;
  if (error_.ok() || !calls().empty()) outbox_.Log(error.message());
  breakage_ = error_told_ ? error_ : error;
  if (!error_told_) error_ = Overrides(error) ? error : disorder_;
  broken_ = true;
  nccl_.reset();
  matched_.clear();
  for (Call& call : roll_call_.calls()) FailCall(call, error_, now);
  pipelines_.clear();
  unlaunched_.clear();
  match_queue_ = {};
  roll_call_.Clear();
}

void GroupState::Receive(int worker_id, Frame::Body body, absl::Time now) {
  const int worker = view_.FindWorker(worker_id);
  if (broken_ || worker < 0 || worker == view_.self) return;
  std::visit([&](auto& frame) { On(worker, std::move(frame), now); }, body);
}

void GroupState::On(int worker, Row row, absl::Time now) {
  if (departed_[worker]) return Reject(worker, "a row after its last", now);
  for (const auto& descriptor : row.descriptors) {
    if (descriptor->traits().point_to_point)
      return Reject(worker, "a send as a row", now);
  }
  PipelineOf(row.instance).ReceiveCredit(worker, row.credit);
  const int latest = view_.workers[worker].first_rank + row.latest;
  const absl::StatusOr<Call*> call = roll_call_.AddRow(worker, std::move(row));
  if (!call.ok()) return Reject(worker, call.status().message(), now);
  recorder_.RecordWait(view_.members[latest].world_rank, (*call)->Waited(now));
  if ((*call)->missing_rows == 0) Conclude(**call, now);
}

void GroupState::On(int worker, Segment segment, absl::Time now) {
  Pipeline* pipeline = SharedLane(segment.pipeline, worker);
  if (pipeline == nullptr) return Reject(worker, "an unknown lane", now);
  pipeline->Receive(worker, std::move(segment));
}

void GroupState::On(int worker, const Credit& credit, absl::Time now) {
  Pipeline* pipeline = SharedLane(credit.pipeline, worker);
  if (pipeline == nullptr) return Reject(worker, "an unknown lane", now);
  pipeline->ReceiveCredit(worker, credit.limit);
}

void GroupState::On(int worker, const NextKeyed& next_keyed, absl::Time now) {
  // Each launch is of a call that has this worker's row and has not ended here.
  if (worker != 0 || launches_.size() >= roll_call_.calls().size()) {
    return Reject(worker, "a launch of no call", now);
  }
  launches_.push_back(next_keyed.key);
  LaunchKeyed();
}

void GroupState::On(int worker, const Departure& departure, absl::Time now) {
  if (!IsOn(worker, departure.rank)) {
    return Reject(worker, "the departure of another's replica", now);
  }
  // The Break that went before it may have been lost with its link.
  if (departure.broken && !departure.error.ok()) Fail(departure.error, now);
  Depart(departure, now);
  if (departure.broken) Fail(error_, now);
}

void GroupState::On(int worker, const Goodbye& /*goodbye*/,
                    absl::Time /*now*/) {
  exited_[worker] = departed_[worker];
}

void GroupState::On(int /*worker*/, const collectives::Break& broke,
                    absl::Time now) {
  Fail(broke.error, now);
}

void GroupState::On(int worker, const StallQuery& stall_query, absl::Time now) {
  Send(worker, stall_inspector_.Answer(stall_query, now));
}

void GroupState::On(int worker, StallReport stall_report, absl::Time now) {
  if (absl::Status timeout =
          stall_inspector_.OnReport(worker, std::move(stall_report), now);
      !timeout.ok()) {
    Break(timeout, now);
  }
}

void GroupState::Reject(int worker, absl::string_view what, absl::Time now) {
  Break(Blame(Code::kUnavailable, "Peer lost", view_.RanksOn(worker),
              absl::StrCat("cannot be trusted, as ", view_.workers[worker].task,
                           " sent ", what)),
        now);
}

void GroupState::End(Call& call, Code code, absl::Time now,
                     absl::FunctionRef<void(int rank, CallBuffers&)> tell) {
  if (code == Code::kOk) ++completed_[static_cast<int>(call.engine)];
  for (int local = 0; local < view_.local().ranks; ++local) {
    const std::shared_ptr<CallBuffers> buffers =
        roll_call_.Release(call, local);
    if (buffers == nullptr) continue;
    const int rank = view_.local().first_rank + local;
    tell(rank, *buffers);
    if (code == Code::kOk) {
      last_errors_.NoteSuccess(view_.members[rank].world_rank,
                               call.participants[local].arrived);
    }
    recorder_.Record({view_.name, view_.epoch, rank,
                      CallSummary(*call.table[rank], call.instance),
                      call.participants[local].arrived, now, code, call.engine,
                      InputBytesOf(*call.table[rank]), view_.key, call.instance,
                      call.agreed});
  }
}

void GroupState::FailCall(Call& call, const absl::Status& error,
                          absl::Time now) {
  End(call, error.code(), now, [&](int rank, CallBuffers& buffers) {
    const Call::LocalParticipant& participant =
        call.participants[rank - view_.local().first_rank];
    buffers.Fail(Tell(rank, call.table[rank]->collective,
                      participant.asynchronous, error, now));
  });
}

void GroupState::TurnAway(int rank, const Submission& submission,
                          const absl::Status& error, absl::Time now) {
  submission.TurnAway(Tell(rank, submission.descriptor.collective,
                           submission.asynchronous, error, now));
}

absl::Status GroupState::Tell(int rank, Collective collective,
                              bool asynchronous, const absl::Status& error,
                              absl::Time now) {
  using Kind = LastErrors::Kind;
  const bool creation = collective == Collective::kSubgroup;
  const bool refused = creation && (absl::IsInvalidArgument(error) ||
                                    absl::IsResourceExhausted(error));
  const absl::Status cause = CauseOf(view_, error);
  // Other errors leave the replica free to go on.
  if (absl::IsUnavailable(error) || (broken_ && !refused)) {
    Kind kind = broken_ || !disorder_.ok() ? Kind::kLoss : Kind::kLeaving;
    if (!absl::IsUnavailable(error)) kind = Kind::kGivenUp;
    last_errors_.Note(view_.members[rank].world_rank, cause, kind, asynchronous,
                      now);
  }
  if (!creation || view_.parent == nullptr) return error;
  // The replica has made that call on the parent.
  return Fault(error.code(), error.message(),
               view_.parent->FromWorld(RanksAtFault(cause)));
}

void GroupState::Broadcast(const Frame::Body& body) {
  for (int worker = 0; worker < view_.num_workers(); ++worker) {
    if (worker != view_.self && !exited_[worker]) Send(worker, body);
  }
}

void GroupState::Send(int worker, Frame::Body body) {
  outbox_.Send(view_.workers[worker].id,
               {view_.key, view_.epoch, std::move(body)});
}

absl::Status GroupState::Blame(Code code, absl::string_view what,
                               const std::vector<int>& ranks,
                               absl::string_view event) const {
  return Fault(code,
               absl::StrCat(what, " in group \"", view_.name,
                            "\": ", view_.Describe(ranks), " ", event, "."),
               ranks);
}

}  // namespace muster::collectives
