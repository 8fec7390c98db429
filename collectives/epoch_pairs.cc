// A GroupState's Sends and Recvs. Their roll call has two voices: the sender's
// worker makes a SendRequest, and the receiver's worker checks it and returns a
// SendAck.

#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/fault.h"
#include "collectives/gpu/engine_choice.h"
#include "collectives/gpu/nccl_engine.h"
#include "collectives/group_state.h"
#include "collectives/limits.h"
#include "collectives/mismatch.h"

namespace muster::collectives {

void GroupState::SubmitPair(int rank, Submission submission, absl::Time now) {
  // With no partner, there is nobody else to tell.
  const Descriptor& descriptor = submission.descriptor;
  absl::Status status = ValidateRoot(descriptor, rank, view_.size());
  if (submission.key) {
    status.Update(absl::InvalidArgumentError("it takes a tag, and no key"));
  }
  if (!status.ok()) {
    return submission.buffers->Fail(ErrorWithFindings(
        status.code(),
        absl::StrCat("Bad argument in ", Title(view_, descriptor, {}), "."),
        view_, {{rank, true, std::string(status.message())}}));
  }
  if (status = PartnerError(rank, descriptor.root); !status.ok()) {
    return TurnAway(rank, submission, status, now);
  }

  Call& call = roll_call_.EnterAlone(rank, std::move(submission), now);
  NoteActivity(rank, call, now);
  if (call.table[rank]->collective == Collective::kRecv) {
    if (std::optional<SendRequest> send_request =
            match_queue_.Ask(rank, call)) {
      Match(*send_request, call, now);
    }
    return;
  }
  match_queue_.Expect(call);
  SendRequest send_request = {call.serial, rank, call.table[rank],
                              call.inputs[rank]};
  const int worker = view_.members[*call.partner].worker;
  if (worker != view_.self) return Send(worker, std::move(send_request));
  if (Call* recv = match_queue_.Post(send_request))
    Match(send_request, *recv, now);
}

// A Recv from any rank may have been waiting for the very one that died, but
// not for one that left in good order, since a Send ends only once it is
// received.
absl::Status GroupState::PartnerError(int rank, int partner) const {
  if (partner != kAll) return left_[partner].error;
  if (!disorder_.ok()) return disorder_;
  for (int other = 0; other < view_.size(); ++other) {
    if (other != rank && left_[other].error.ok()) return absl::OkStatus();
  }
  return error_;
}

void GroupState::FailIfForsaken(Call& call, absl::Time now) {
  if (call.missing_rows == 0) return;
  int rank = view_.local().first_rank;
  while (call.table[rank] == nullptr) ++rank;
  const absl::Status error = PartnerError(rank, *call.partner);
  if (error.ok()) return;
  if (match_queue_.TakeSend(call.serial) == nullptr)
    match_queue_.Withdraw(rank, call);
  FailCall(call, error, now);
  roll_call_.Drop(call);
}

void GroupState::On(int worker, SendRequest send_request, absl::Time now) {
  const Descriptor& send = *send_request.descriptor;
  const bool sound =
      IsOn(worker, send_request.rank) && IsOn(view_.self, send.root) &&
      send.collective == Collective::kSend &&
      match_queue_.BytesFrom(send_request.rank) <= 2 * kMaxBytesInFlight &&
      (!send_request.input || !Validate(send).ok() ||
       send_request.input->size() == InputBytesOf(send));
  if (!sound) return Reject(worker, "a malformed offer", now);
  // The sender is about to hear that its partner has left.
  if (!left_[send.root].error.ok()) return;
  if (send_request.input) send_request.input = send_request.input->Copy();
  if (Call* recv = match_queue_.Post(send_request))
    Match(send_request, *recv, now);
}

void GroupState::Match(const SendRequest& send_request, Call& recv,
                       absl::Time now) {
  recv.table[send_request.rank] = send_request.descriptor;
  recv.missing_rows = 0;
  recv.agreed = now;
  absl::StatusOr<Outcome> outcome = AgreeSend(
      view_, recv.table, send_request.rank, send_request.descriptor->root);
  const int to = send_request.descriptor->root;
  // Only a pipeline waits for a receiver that does not read, and holds its
  // senders back meanwhile.
  const bool moves =
      outcome.ok() && InputBytesOf(*send_request.descriptor) > 0 &&
      (!send_request.input || recv.table[to]->on_gpu ||
       recv.participants[to - view_.local().first_rank].buffers->Backlogged());
  if (moves && error_.ok() && TakesNccl(view_, recv.table)) {
    Nccl().Connect();
    matched_.push_back({send_request, &recv, *std::move(outcome)});
  } else {
    Accept(send_request, recv, outcome,
           moves ? EngineKind::kCpu : EngineKind::kNone, now);
  }
}

void GroupState::Accept(const SendRequest& send_request, Call& recv,
                        const absl::StatusOr<Outcome>& outcome,
                        EngineKind engine, absl::Time now) {
  const int from = send_request.rank;
  const int to = send_request.descriptor->root;
  const int worker = view_.members[from].worker;
  const bool moves = engine != EngineKind::kNone;
  if (worker != view_.self) {
    Send(worker, SendAck{send_request.id, outcome.status(), engine});
  } else if (!moves) {
    On(worker, SendAck{send_request.id, outcome.status()}, now);
  } else {
    // Both ends are here, and become one call.
    Call& send = *match_queue_.TakeSend(send_request.id);
    const int local = from - view_.local().first_rank;
    recv.participants[local] = std::move(send.participants[local]);
    recv.participants[local].buffers->Begin({});
    roll_call_.Drop(send);
  }

  if (moves) {
    recv.participants[to - view_.local().first_rank].buffers->Begin(*outcome);
    return MovePair(recv, send_request.id, from, to, engine);
  }
  if (outcome.ok()) {
    recv.engine = EngineKind::kCpu;
    End(recv, absl::StatusCode::kOk, now,
        [&](int /*rank*/, CallBuffers& buffers) {
          buffers.Answer(*outcome, send_request.input.value_or(Bytes()));
        });
  } else {
    FailCall(recv, outcome.status(), now);
  }
  roll_call_.Drop(recv);
}

void GroupState::MovePair(Call& call, int64_t id, int from, int to,
                          EngineKind engine) {
  Plan plan = MakeSendPlan(view_, from, to, InputBytesOf(*call.table[from]));
  std::vector<int> workers = {view_.members[from].worker,
                              view_.members[to].worker};
  call.engine = engine;
  if (engine == EngineKind::kCpu)
    return PairLane(workers[0], workers[1]).Add(call, std::move(plan));
  if (workers[0] == workers[1]) workers.pop_back();
  Nccl().Add(call, std::move(plan), {{.number = id}, from}, std::move(workers));
}

void GroupState::On(int worker, const SendAck& send_ack, absl::Time now) {
  Call* send = match_queue_.TakeSend(send_ack.id);
  if (send == nullptr || !IsOn(worker, *send->partner)) {
    return Reject(worker, "a receipt for no offer", now);
  }
  int from = view_.local().first_rank;
  while (send->table[from] == nullptr) ++from;
  const bool sound = send_ack.engine == EngineKind::kNone
                         ? send->inputs[from].has_value()
                         : InputBytesOf(*send->table[from]) > 0 &&
                               (send_ack.engine == EngineKind::kCpu ||
                                TakesNccl(view_, send->table));
  if (send_ack.error.ok() && !sound)
    return Reject(worker, "a receipt for the wrong engine", now);
  send->agreed = now;
  if (!send_ack.error.ok()) {
    FailCall(*send, send_ack.error, now);
  } else if (send_ack.engine == EngineKind::kNone) {
    send->engine = EngineKind::kCpu;
    End(*send, absl::StatusCode::kOk, now,
        [](int /*rank*/, CallBuffers& buffers) { buffers.Answer({}, {}); });
  } else {
    send->missing_rows = 0;
    send->participants[from - view_.local().first_rank].buffers->Begin({});
    MovePair(*send, send_ack.id, from, *send->partner, send_ack.engine);
    // It has arrived, as far as a stall inspection is concerned.
    send->table[*send->partner] = send->table[from];
    return;
  }
  roll_call_.Drop(*send);
}

}  // namespace muster::collectives
