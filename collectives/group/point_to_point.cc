#include "collectives/group/point_to_point.h"

#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/agreement/engine_choice.h"
#include "collectives/agreement/mismatch.h"
#include "collectives/base/limits.h"

namespace muster::collectives {

void PointToPoint::Submit(int rank, Submission submission, absl::Time now) {
  // With no partner, there is nobody else to tell.
  const Descriptor& descriptor = submission.descriptor;
  absl::Status status = ValidateRoot(descriptor, rank, view_.size());
  // That may be why it has none, as for a name that is no member's.
  if (!status.ok() && !descriptor.refusal.ok()) status = descriptor.refusal;
  if (submission.key) {
    status.Update(absl::InvalidArgumentError("it takes a tag, and no key"));
  }
  if (!status.ok()) {
    status = ErrorWithFindings(
        status.code(),
        absl::StrCat("Bad argument in ", Title(view_, descriptor, {}), "."),
        view_,
        {{rank, true,
          absl::StrCat(status.message(), descriptor.site.known() ? "," : "",
                       descriptor.site.At())}});
  } else {
    status = departures_.ErrorFor(rank, descriptor.root);
  }
  if (!status.ok()) return finisher_.TurnAway(rank, submission, status, now);

  Call& call = roll_call_.EnterAlone(rank, std::move(submission), now);
  if (call.table[rank]->collective == Collective::kRecv) {
    if (std::optional<SendRequest> request = queue_.AddRecv(rank, call))
      OnMatch(*request, call, now);
    return;
  }
  queue_.AwaitAck(call);
  SendRequest request = {call.serial, rank, call.table[rank],
                         call.inputs[rank]};
  const int worker = view_.members[*call.partner].worker;
  if (worker != view_.self)
    return outbox_.SendInGroup(view_, worker, std::move(request));
  if (Call* recv = queue_.AddSend(request)) OnMatch(request, *recv, now);
}

absl::Status PointToPoint::Receive(int worker, SendRequest request,
                                   absl::Time now) {
  const Descriptor& send = *request.descriptor;
  const bool sound = view_.IsOn(worker, request.rank) &&
                     view_.IsOn(view_.self, send.root) &&
                     send.collective == Collective::kSend &&
                     queue_.BytesFrom(request.rank) <= 2 * kMaxBytesInFlight &&
                     (!request.input || !Validate(send).ok() ||
                      request.input->size() == InputBytesOf(send));
  if (!sound) return view_.BlameBadFrame(worker, "a malformed send");
  // The sender is about to hear that its partner has left.
  if (departures_.Find(send.root) != nullptr) return absl::OkStatus();
  if (request.input) request.input = request.input->Copy();
  if (Call* recv = queue_.AddSend(request)) OnMatch(request, *recv, now);
  return absl::OkStatus();
}

void PointToPoint::OnMatch(const SendRequest& request, Call& recv,
                           absl::Time now) {
  const int to = request.descriptor->root;
  recv.table[request.rank] = request.descriptor;
  recv.missing_rows = 0;
  recv.agreed = now;
  Match match = {request, &recv,
                 AgreeSend(view_, recv.table, request.rank, to)};
  // Only an engine waits for a receiver that does not read, and holds its
  // senders back meanwhile.
  const bool moves =
      match.outcome.ok() && InputBytesOf(*request.descriptor) > 0 &&
      (!request.input || recv.table[to]->on_gpu ||
       recv.participants[view_.LocalOf(to)].buffers->Backlogged());
  if (match.outcome.ok() && request.descriptor->check_only) {
    Accept(match, EngineKind::kDelegate, now);
  } else if (moves && departures_.error().ok() &&
             TakesNccl(view_, recv.table)) {
    engines_.Get(EngineKind::kNccl).Connect();
    awaiting_nccl_.push_back(std::move(match));
  } else {
    Accept(match, moves ? EngineKind::kCpu : EngineKind::kNone, now);
  }
}

// A communicator needs every worker, and one whose replicas have left may never
// connect. Sends between the others go on without it.
bool PointToPoint::Advance(absl::Time now) {
  if (awaiting_nccl_.empty()) return false;
  const bool whole = departures_.error().ok();
  if (whole && !engines_.Get(EngineKind::kNccl).Connect()) return false;
  for (const Match& match : std::exchange(awaiting_nccl_, {})) {
    Accept(match, whole ? EngineKind::kNccl : EngineKind::kCpu, now);
  }
  return true;
}

void PointToPoint::Accept(const Match& match, EngineKind engine,
                          absl::Time now) {
  const SendRequest& request = match.request;
  Call& recv = *match.recv;
  const MatchedSend matched = {request.id, request.rank,
                               request.descriptor->root};
  const SendAck ack = {request.id, match.outcome.status(), engine};
  if (!view_.IsLocal(matched.from)) {
    outbox_.SendInGroup(view_, view_.members[matched.from].worker, ack);
  } else if (Call& send = *queue_.TakeSend(request.id);
             engine == EngineKind::kNone || engine == EngineKind::kDelegate) {
    OnAck(send, ack, now);
  } else {
    // Both ends are here, and become one call.
    const int local = view_.LocalOf(matched.from);
    recv.participants[local] = std::move(send.participants[local]);
    recv.participants[local].buffers->Begin({});
    roll_call_.Drop(send);
  }

  if (!match.outcome.ok()) {
    finisher_.Fail(recv, match.outcome.status(), now);
    roll_call_.Drop(recv);
  } else if (engine == EngineKind::kNone) {
    recv.engine = EngineKind::kCpu;
    finisher_.Succeed(recv, now, [&](int /*rank*/, CallBuffers& buffers) {
      buffers.Answer(*match.outcome, request.input.value_or(Bytes()));
    });
  } else {
    recv.participants[view_.LocalOf(matched.to)].buffers->Begin(*match.outcome);
    Move(recv, matched, engine, now);
  }
}

absl::Status PointToPoint::Receive(int worker, const SendAck& ack,
                                   absl::Time now) {
  Call* send = queue_.TakeSend(ack.id);
  if (send == nullptr || !view_.IsOn(worker, *send->partner)) {
    return view_.BlameBadFrame(worker, "an ack for no send");
  }
  const int from = send->Caller(view_);
  const bool sound = send->table[from]->check_only
                         ? ack.engine == EngineKind::kDelegate
                     : ack.engine == EngineKind::kNone
                         ? send->inputs[from].has_value()
                         : InputBytesOf(*send->table[from]) > 0 &&
                               (ack.engine == EngineKind::kCpu ||
                                (ack.engine == EngineKind::kNccl &&
                                 TakesNccl(view_, send->table)));
  if (ack.error.ok() && !sound)
    return view_.BlameBadFrame(worker, "an ack for the wrong engine");
  OnAck(*send, ack, now);
  return absl::OkStatus();
}

void PointToPoint::OnAck(Call& send, const SendAck& ack, absl::Time now) {
  send.agreed = now;
  if (!ack.error.ok()) {
    finisher_.Fail(send, ack.error, now);
    roll_call_.Drop(send);
  } else if (ack.engine == EngineKind::kNone) {
    send.engine = EngineKind::kCpu;
    finisher_.Succeed(send, now, [](int /*rank*/, CallBuffers& buffers) {
      buffers.Answer({}, {});
    });
  } else {
    const int from = send.Caller(view_);
    send.missing_rows = 0;
    send.participants[view_.LocalOf(from)].buffers->Begin({});
    Move(send, {ack.id, from, *send.partner}, ack.engine, now);
  }
}

void PointToPoint::Move(Call& call, const MatchedSend& send, EngineKind engine,
                        absl::Time now) {
  call.engine = engine;
  if (engine != EngineKind::kDelegate) {
    engines_.Get(engine).Add(call,
                             MakeSendPlan(view_, send.from, send.to,
                                          InputBytesOf(*call.table[send.from])),
                             send);
  }
  // The receiver has arrived, as far as the stall inspector is concerned.
  if (call.table[send.to] == nullptr)
    call.table[send.to] = call.table[send.from];
  if (engine == EngineKind::kDelegate) finisher_.SucceedIfFinished(call, now);
}

void PointToPoint::CheckPartner(Call& call, absl::Time now) {
  if (call.missing_rows == 0) return;
  const int rank = call.Caller(view_);
  const absl::Status error = departures_.ErrorFor(rank, *call.partner);
  if (error.ok()) return;
  if (queue_.TakeSend(call.serial) == nullptr) queue_.RemoveRecv(rank, call);
  finisher_.Fail(call, error, now);
  roll_call_.Drop(call);
}

void PointToPoint::Clear() {
  queue_ = {};
  awaiting_nccl_.clear();
}

}  // namespace muster::collectives
