#include "collectives/group/group_state.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <variant>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "collectives/agreement/engine_choice.h"
#include "collectives/agreement/mismatch.h"
#include "collectives/base/errors.h"
#include "collectives/base/limits.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"
#include "collectives/cpu/inline_call.h"

namespace muster::collectives {
namespace {

using Code = absl::StatusCode;

GroupView WithNccl(GroupView view, const GroupContext& context) {
  view.why_not_nccl = WhyNotNccl(view);
  // No sound view says otherwise.
  if (view.why_not_nccl.empty() && context.make_nccl_engine == nullptr) {
    view.why_not_nccl = "this worker has no NCCL";
  }
  return view;
}

void Begin(const GroupView& view, const Call& call,
           const Agreement& agreement) {
  for (const int rank : view.local().ranks)
    call.participants[view.LocalOf(rank)].buffers->Begin(agreement.For(rank));
}

template <typename... Kinds>
bool IsOneOf(const Frame::Body& body) {
  return (std::holds_alternative<Kinds>(body) || ...);
}

}  // namespace

GroupState::GroupState(GroupView view, const GroupContext& context,
                       LastErrors& last_errors)
    : view_(WithNccl(std::move(view), context)),
      outbox_(context.outbox),
      recorder_(context.recorder),
      last_errors_(last_errors),
      roll_call_(view_),
      departures_(view_),
      finisher_(view_, roll_call_, departures_, last_errors, recorder_),
      watchers_(view_, departures_, outbox_),
      engines_(view_, outbox_, context.pool, context.make_nccl_engine),
      point_to_point_(view_, outbox_, roll_call_, departures_, engines_,
                      finisher_),
      exchange_(RowExchange::For(
          view_, roll_call_, outbox_,
          [this](const Instance& instance, int worker) {
            return engines_.cpu().PipelineOf(instance).CreditFor(worker);
          })) {}

void GroupState::Submit(int rank, Submission submission, absl::Time now) {
  Enter(rank, std::move(submission), now);
  BreakIf(finisher_.launch_error(), now);
}

void GroupState::Enter(int rank, Submission submission, absl::Time now) {
  const int local = view_.LocalOf(rank);
  if (roll_call_.unmatched(local) >= 2 * kMaxCallsInFlight) {
    Break(
        view_.Blame(Code::kResourceExhausted, "Limit exceeded", {rank},
                    "went on calling long after its calls were being refused"),
        now);
  }
  const bool point_to_point = submission.descriptor.traits().point_to_point;
  if (broken() || departures_.Find(rank) != nullptr ||
      (!error().ok() && !point_to_point)) {
    error_told_ = true;
    return finisher_.TurnAway(rank, submission, error(), now);
  }
  // A call that cannot go ahead still takes its turn, or this replica's later
  // calls would be matched with the wrong ones.
  if (absl::Status status = Admit(rank, submission); !status.ok()) {
    submission.descriptor = Refusing(submission.descriptor, status);
    submission.input.reset();
    if (roll_call_.load(local).calls >= kMaxCallsInFlight) {
      // With no room to wait in, the replica hears of it at once.
      status = view_.Blame(status.code(), "Limit exceeded", {rank},
                           absl::StrCat("was refused: ", status.message()));
      std::exchange(submission.buffers, nullptr)->Fail(status);
      // A Send or a Recv has no turn to leave behind, and its partner would
      // take the next one for it.
      if (point_to_point) return Break(status, now);
    }
  }
  if (point_to_point)
    return point_to_point_.Submit(rank, std::move(submission), now);

  Call& call = roll_call_.Enter(rank, std::move(submission), now);
  recorder_.RecordWait(view_.ToWorld(rank), call.Waited(now));
  if (call.missing_locals > 0) return;

  Row row = roll_call_.MakeRow(call);
  row.latest = local;
  exchange_->Share(std::move(row));
  if (call.missing_rows == 0) Conclude(call, now);
  BreakIf(TakeRelayedRows(now), now);
}

absl::Status GroupState::Admit(int rank, const Submission& submission) const {
  const RollCall::Load& load = roll_call_.load(view_.LocalOf(rank));
  if (load.calls >= kMaxCallsInFlight) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "it has ", kMaxCallsInFlight, " calls in flight, which is the limit"));
  }
  const Descriptor& descriptor = submission.descriptor;
  MUSTER_RETURN_IF_ERROR(Validate(descriptor, rank, view_.size()));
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
  const bool is_ordered = !call.instance.key;
  if (is_ordered) history_.Add(call.table, call.instance);
  if (!agreement.ok()) {
    finisher_.Fail(call,
                   is_ordered
                       ? history_.Explain(agreement.status(), view_.size())
                       : agreement.status(),
                   now);
    return roll_call_.Drop(call);
  }
  call.agreed = now;
  if (call.table[0]->check_only) {
    call.engine = EngineKind::kDelegate;
    Begin(view_, call, *agreement);
    return finisher_.SucceedIfFinished(call, now);
  }
  Plan plan = MakePlan(view_, call.table, *agreement);
  const bool nccl = agreement->path == Path::kNccl && !plan.empty();
  call.engine = nccl ? EngineKind::kNccl : EngineKind::kCpu;
  if (!nccl && !plan.empty()) WarnIfHintIsIgnored(call);
  if (agreement->path == Path::kInline || plan.empty())
    return AnswerInline(call, *agreement, plan, now);

  Begin(view_, call, *agreement);
  engines_.Get(call.engine).Add(call, std::move(plan), std::nullopt);
}

void GroupState::AnswerInline(Call& call, const Agreement& agreement,
                              const Plan& plan, absl::Time now) {
  if (agreement.For(0).verdict &&
      call.table[0]->collective == Collective::kCommit)
    ++commits_;
  std::optional<Bytes> output;
  finisher_.Succeed(call, now, [&](int rank, CallBuffers& buffers) {
    const Outcome& outcome = agreement.For(rank);
    if (!output || agreement.outcomes.size() > 1) {
      output = RunInline(view_, call, plan, rank, BytesOf(outcome.outputs));
    }
    buffers.Answer(outcome, *output);
  });
}

// Replicas hear of it too, as a daemon that the SDK started logs only errors.
void GroupState::WarnIfHintIsIgnored(const Call& call) {
  if (call.table[0]->hint != Hint::kNccl) return;
  const auto [reason, is_new] =
      warned_of_.insert(WhyNotNccl(view_, call.table));
  if (!is_new) return;
  const std::string message = absl::StrCat(
      Title(view_, *call.table[0], call.instance),
      " has the hint \"nccl\", but takes the CPU engine: ", *reason, ".");
  outbox_.Log(message);
  if (view_.self == 0) call.participants[0].buffers->Warn(message);
}

bool GroupState::Advance(absl::Time now) {
  bool progressed = exchange_->Flush();
  absl::Status failure;
  engines_.ForEach([&](Engine& engine) {
    progressed |= engine.Advance(now);
    while (Call* call = engine.TakeFinished()) {
      finisher_.Succeed(*call, now, [](int /*rank*/, CallBuffers& buffers) {
        buffers.Finish();
      });
      progressed = true;
    }
    // A worker that leaves takes its end of a communicator with it, which harms
    // only the calls that are on that.
    if (!engine.idle() || departures_.error().ok())
      failure.Update(engine.error());
  });
  progressed |= point_to_point_.Advance(now);
  BreakIf(failure, now);
  return progressed || !failure.ok();
}

void GroupState::Tick() {
  if (departures_.disorder().ok() || watchers_.broken()) return;
  // A death between calls breaks nothing here, as the calls that the replica
  // had finished go on. Watchers hear of it once their delegates have ended
  // those.
  const auto is_running = [](const Call& call) {
    return call.engine == EngineKind::kDelegate && !call.partner;
  };
  if (std::none_of(calls().begin(), calls().end(), is_running))
    watchers_.OnBroken(departures_.disorder());
}

Call* GroupState::FindCall(int rank, const CallBuffers& buffers) {
  for (Call& call : roll_call_.calls()) {
    if (call.participants[view_.LocalOf(rank)].buffers.get() == &buffers)
      return &call;
  }
  return nullptr;
}

void GroupState::OnFinished(int rank, const CallBuffers& buffers,
                            absl::Time now) {
  Call* call = FindCall(rank, buffers);
  if (call != nullptr && call->engine == EngineKind::kDelegate)
    finisher_.SucceedIfFinished(*call, now);
}

void GroupState::Watch(int rank, std::shared_ptr<Watcher> watcher) {
  if (departures_.Find(rank) != nullptr)
    return watcher->OnBroken(error(), /*left=*/true);
  watchers_.Add(rank, std::move(watcher));
}

void GroupState::ExtendTimeouts(int rank, absl::Duration by) {
  for (Call& call : roll_call_.calls())
    call.participants[view_.LocalOf(rank)].timeout += by;
}

void GroupState::Cancel(int rank, const CallBuffers& buffers, absl::Time now) {
  if (const Call* call = FindCall(rank, buffers)) {
    BreakFor(rank,
             "cancelled " + TitleAndSite(*call->table[rank], call->instance),
             now);
  }
}

void GroupState::Abort(int rank, absl::string_view reason, absl::Time now) {
  BreakFor(rank, "aborted: " + Printable(reason, kMaxReasonBytes), now);
}

void GroupState::BreakFor(int rank, absl::string_view action, absl::Time now) {
  Break(departures_.WithCause(
            view_.Blame(Code::kCancelled, "Abort", {rank}, action),
            last_errors_.Of(view_.ToWorld(rank))),
        now);
}

std::string GroupState::DuringUnfinished(int rank) const {
  for (const Call& call : calls()) {
    if (call.participants[view_.LocalOf(rank)].buffers != nullptr)
      return " during " + TitleAndSite(*call.table[rank], call.instance);
  }
  return "";
}

void GroupState::AnnounceLeaving(int rank, absl::Time now) {
  const std::string event = absl::StrCat(kLeft, DuringUnfinished(rank));
  Break(departures_.WithCause(view_.BlameLoss({rank}, event),
                              last_errors_.Of(view_.ToWorld(rank))),
        now);
}

void GroupState::Leave(int rank, absl::string_view how, absl::Time now) {
  if (departures_.Find(rank) != nullptr) return;
  exchange_->Flush();
  watchers_.Remove(rank, how);
  const Activity& activity = roll_call_.activity(view_.LocalOf(rank));
  const std::string during = DuringUnfinished(rank);
  Departure departure{
      .rank = rank,
      .orderly = last_errors_.LeavesInOrder(view_.ToWorld(rank), how),
      .cause = last_errors_.ReasonToLeave(view_.ToWorld(rank), how),
      .relayed = exchange_->relayed()};
  if (!during.empty()) {
    departure.event = absl::StrCat(how, during);
    Break(departures_.WithCause(view_.BlameLoss({rank}, departure.event),
                                departure.cause),
          now);
  } else if (activity.calls == 0) {
    departure.event = absl::StrCat(how, " before its first call");
  } else {
    departure.event =
        absl::StrCat(how, " after its ", FormatOrdinal(activity.calls),
                     " call, ", activity.last.TitleAndSite());
  }
  Depart(departure, how, now);
  BreakIf(finisher_.launch_error(), now);
  departure.error = broken() ? breakage_ : error();
  departure.broken = broken();
  Broadcast(departure);
}

void GroupState::Depart(const Departure& departure, absl::string_view how,
                        absl::Time now) {
  if (departures_.Find(departure.rank) != nullptr) return;
  departures_.Add(departure, how);
  if (!departure.orderly && !broken() &&
      !absl::StartsWith(departure.event, kCalledReform)) {
    recorder_.NoteFailure(view_, departures_.disorder(), /*broke=*/true);
  }
  const int worker = view_.members[departure.rank].worker;
  if (!last_relayed_) last_relayed_ = departure.relayed;
  const bool awaits_tables = exchange_->relayed() < *last_relayed_;
  for (auto next = roll_call_.calls().begin();
       next != roll_call_.calls().end();) {
    Call& call = *next++;
    if (call.partner) {
      point_to_point_.CheckPartner(call, now);
    } else if (worker == view_.self || awaits_tables
                   ? call.missing_locals > 0
                   : !call.HasRow(view_.workers[worker])) {
      FailUnanswerable(call, now);
    }
  }
  watchers_.Review();
}

void GroupState::FailUnanswerable(Call& call, absl::Time now) {
  error_told_ |= call.missing_locals < view_.local().size();
  finisher_.Fail(call, error(), now);
}

void GroupState::LoseWorker(WorkerId id, absl::string_view why,
                            absl::Time now) {
  const int worker = view_.FindWorker(id);
  if (worker < 0 || departures_.AllOn(worker)) return;
  std::vector<int> ranks = view_.RanksOn(worker);
  std::erase_if(ranks, [this](int rank) { return departures_.Find(rank); });
  Break(view_.BlameUnreachable(ranks, why), now);
}

void GroupState::LoseLink(WorkerId id, absl::string_view why, absl::Time now) {
  const int worker = view_.FindWorker(id);
  if (worker < 0 || departures_.AllOn(worker)) return;
  std::vector<int> ranks;
  std::ranges::merge(view_.RanksOn(worker), view_.local().ranks,
                     std::back_inserter(ranks));
  Break(view_.Blame(Code::kUnavailable, "Link stalled", ranks,
                    absl::StrCat("cannot reach each other, as ", why)),
        now);
}

void GroupState::Break(const absl::Status& error, absl::Time now) {
  if (broken()) return;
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
                       [](const auto& participant) {
                         return participant.buffers != nullptr;
                       });
  };
  return departures_.disorder().ok() || absl::IsDeadlineExceeded(error) ||
         RanksAtFault(CauseOf(view_, error)).empty() ||
         std::any_of(calls().begin(), calls().end(), is_finished_there);
}

void GroupState::Fail(const absl::Status& error, absl::Time now) {
  if (broken()) return;
  exchange_->Flush();
  if (departures_.error().ok() || !calls().empty()) {
    outbox_.Log(error.message());
    recorder_.NoteFailure(view_, error, !IsRefusal(error));
  }
  if (error_told_) {
    breakage_ = error_ = departures_.error();
  } else {
    error_ = Overrides(error) ? error : departures_.disorder();
    breakage_ = error;
  }
  // First, as a replica is not told while an engine has its memory.
  engines_.Abort();
  point_to_point_.Clear();
  finisher_.OnBroken();
  for (Call& call : roll_call_.calls()) finisher_.Fail(call, error_, now);
  roll_call_.Clear();
  watchers_.OnBroken(error_);
}

void GroupState::Receive(WorkerId from, Frame::Body body, absl::Time now) {
  const int worker = view_.FindWorker(from);
  if (worker < 0 || worker == view_.self) return;
  // Subgroups may outlast a broken group, and need to know who has left.
  if (broken() && !IsOneOf<Departure, Heard>(body)) return;
  BreakIf(Route(worker, std::move(body), now), now);
  BreakIf(finisher_.launch_error(), now);
}

absl::Status GroupState::Route(int worker, Frame::Body body, absl::Time now) {
  if (auto* row = std::get_if<Row>(&body))
    return On(worker, std::move(*row), now);
  if (auto* relay = std::get_if<Relay>(&body)) {
    if (last_relayed_ && exchange_->relayed() >= *last_relayed_)
      return absl::OkStatus();
    MUSTER_RETURN_IF_ERROR(exchange_->Receive(worker, std::move(*relay)));
    return TakeRelayedRows(now);
  }
  if (IsOneOf<Segment, Credit, NextKeyed>(body))
    return PassToEngine(EngineKind::kCpu, worker, std::move(body));
  if (IsOneOf<NcclId, NcclVote>(body))
    return PassToEngine(EngineKind::kNccl, worker, std::move(body));
  if (auto* request = std::get_if<SendRequest>(&body))
    return point_to_point_.Receive(worker, std::move(*request), now);
  if (const auto* ack = std::get_if<SendAck>(&body))
    return point_to_point_.Receive(worker, *ack, now);
  if (const auto* departure = std::get_if<Departure>(&body))
    return On(worker, *departure, now);
  if (const auto* broke = std::get_if<collectives::Break>(&body)) {
    Fail(broke->error, now);
  } else if (IsOneOf<Heard>(body)) {
    watchers_.OnWorkerHeard(worker);
  } else if (IsOneOf<Goodbye>(body)) {
    departures_.OnGoodbye(worker);
  }
  return absl::OkStatus();
}

absl::Status GroupState::PassToEngine(EngineKind kind, int worker,
                                      Frame::Body body) {
  if (kind == EngineKind::kNccl && !view_.why_not_nccl.empty()) {
    return view_.BlameBadFrame(worker,
                               "a frame for NCCL, which the group cannot use");
  }
  Engine& engine = engines_.Get(kind);
  const bool was_sound = engine.error().ok();
  engine.Receive(worker, std::move(body));
  return was_sound ? engine.error() : absl::OkStatus();
}

absl::Status GroupState::On(int worker, Row row, absl::Time now) {
  if (departures_.AnyOn(worker))
    return view_.BlameBadFrame(worker, "a row after its last");
  engines_.cpu().PipelineOf(row.instance).ReceiveCredit(worker, row.credit);
  return AddRow(worker, std::move(row), now);
}

absl::Status GroupState::TakeRelayedRows(absl::Time now) {
  MUSTER_RETURN_IF_ERROR(exchange_->Deliver([&](int worker, Row row) {
    // No call after one that breaks the group may end well.
    const absl::Status status = AddRow(worker, std::move(row), now);
    return status.ok() ? finisher_.launch_error() : status;
  }));
  if (last_relayed_ && exchange_->relayed() >= *last_relayed_) {
    for (Call& call : roll_call_.calls()) {
      if (!call.partner && call.missing_rows > 0) FailUnanswerable(call, now);
    }
  }
  return absl::OkStatus();
}

absl::Status GroupState::AddRow(int worker, Row row, absl::Time now) {
  const int latest = row.latest;
  const absl::StatusOr<Call*> call = roll_call_.AddRow(worker, std::move(row));
  if (!call.ok()) return view_.BlameBadFrame(worker, call.status().message());
  if (latest >= 0) {
    recorder_.RecordWait(view_.ToWorld(view_.RanksOn(worker)[latest]),
                         (*call)->Waited(now));
  }
  if ((*call)->missing_rows == 0) Conclude(**call, now);
  return absl::OkStatus();
}

absl::Status GroupState::On(int worker, const Departure& departure,
                            absl::Time now) {
  if (!view_.IsOn(worker, departure.rank)) {
    return view_.BlameBadFrame(worker, "the departure of another's replica");
  }
  // The Break that went before it may have been lost with its link.
  if (departure.broken && !departure.error.ok()) Fail(departure.error, now);
  OnDeparture(departure, now);
  if (departure.broken) Fail(error(), now);
  return absl::OkStatus();
}

void GroupState::Broadcast(const Frame::Body& body) {
  for (int worker = 0; worker < view_.num_workers(); ++worker) {
    if (worker != view_.self && !departures_.said_goodbye(worker))
      outbox_.SendInGroup(view_, worker, body);
  }
}

}  // namespace muster::collectives
