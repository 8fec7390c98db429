// An Epoch's Sends and Recvs. Their roll call has two voices: the sender's
// worker makes an Offer, and the receiver's worker checks it and returns a
// Receipt.

#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/epoch.h"
#include "collectives/fault.h"
#include "collectives/gpu/engine_choice.h"
#include "collectives/gpu/nccl_lane.h"
#include "collectives/limits.h"
#include "collectives/mismatch.h"

namespace muster::collectives {

void Epoch::SubmitPair(int rank, Submission submission, absl::Time now) {
  // With no partner, there is nobody else to tell.
  const Descriptor& descriptor = submission.descriptor;
  absl::Status status = ValidateRoot(descriptor, rank, roster_.size());
  if (submission.key) {
    status.Update(absl::InvalidArgumentError("it takes a tag, and no key"));
  }
  if (!status.ok()) {
    return submission.port->Fail(Report(
        status.code(),
        absl::StrCat("Bad argument in ", Title(roster_, descriptor, {}), "."),
        roster_, {{rank, true, std::string(status.message())}}));
  }
  if (status = PartnerError(rank, descriptor.root); !status.ok()) {
    return TurnAway(rank, submission, status, now);
  }

  Call& call = roll_call_.EnterAlone(rank, std::move(submission), now);
  NoteActivity(rank, call, now);
  if (call.table[rank]->collective == Collective::kRecv) {
    if (std::optional<Offer> offer = mailroom_.Ask(rank, call)) {
      Match(*offer, call, now);
    }
    return;
  }
  mailroom_.Expect(call);
  Offer offer = {call.serial, rank, call.table[rank], call.inputs[rank]};
  const int worker = roster_.members[*call.partner].worker;
  if (worker != roster_.self) return Send(worker, std::move(offer));
  if (Call* recv = mailroom_.Post(offer)) Match(offer, *recv, now);
}

// A Recv from any rank may have been waiting for the very one that died, but
// not for one that left in good order, since a Send ends only once it is
// received.
absl::Status Epoch::PartnerError(int rank, int partner) const {
  if (partner != kAll) return left_[partner].error;
  if (!disorder_.ok()) return disorder_;
  for (int other = 0; other < roster_.size(); ++other) {
    if (other != rank && left_[other].error.ok()) return absl::OkStatus();
  }
  return error_;
}

void Epoch::FailIfForsaken(Call& call, absl::Time now) {
  if (call.missing_rows == 0) return;
  int rank = roster_.local().first_rank;
  while (call.table[rank] == nullptr) ++rank;
  const absl::Status error = PartnerError(rank, *call.partner);
  if (error.ok()) return;
  if (mailroom_.TakeSend(call.serial) == nullptr)
    mailroom_.Withdraw(rank, call);
  FailCall(call, error, now);
  roll_call_.Drop(call);
}

void Epoch::On(int worker, Offer offer, absl::Time now) {
  const Descriptor& send = *offer.descriptor;
  const bool sound = IsOn(worker, offer.rank) &&
                     IsOn(roster_.self, send.root) &&
                     send.collective == Collective::kSend &&
                     mailroom_.BytesFrom(offer.rank) <= 2 * kMaxBytesInFlight &&
                     (!offer.input || !Validate(send).ok() ||
                      offer.input->size() == InputBytesOf(send));
  if (!sound) return Reject(worker, "a malformed offer", now);
  // The sender is about to hear that its partner has left.
  if (!left_[send.root].error.ok()) return;
  if (offer.input) offer.input = offer.input->Copy();
  if (Call* recv = mailroom_.Post(offer)) Match(offer, *recv, now);
}

void Epoch::Match(const Offer& offer, Call& recv, absl::Time now) {
  recv.table[offer.rank] = offer.descriptor;
  recv.missing_rows = 0;
  recv.agreed = now;
  absl::StatusOr<Outcome> outcome =
      AgreePair(roster_, recv.table, offer.rank, offer.descriptor->root);
  const int to = offer.descriptor->root;
  // Only a lane waits for a receiver that does not read, and holds its senders
  // back meanwhile.
  const bool moves =
      outcome.ok() && InputBytesOf(*offer.descriptor) > 0 &&
      (!offer.input || recv.table[to]->on_gpu ||
       recv.seats[to - roster_.local().first_rank].port->Backlogged());
  if (moves && error_.ok() && TakesNccl(roster_, recv.table)) {
    Nccl().Connect();
    matched_.push_back({offer, &recv, *std::move(outcome)});
  } else {
    Accept(offer, recv, outcome, moves ? Engine::kCpu : Engine::kNone, now);
  }
}

void Epoch::Accept(const Offer& offer, Call& recv,
                   const absl::StatusOr<Outcome>& outcome, Engine engine,
                   absl::Time now) {
  const int from = offer.rank;
  const int to = offer.descriptor->root;
  const int worker = roster_.members[from].worker;
  const bool moves = engine != Engine::kNone;
  if (worker != roster_.self) {
    Send(worker, Receipt{offer.id, outcome.status(), engine});
  } else if (!moves) {
    On(worker, Receipt{offer.id, outcome.status()}, now);
  } else {
    // Both ends are here, and become one call.
    Call& send = *mailroom_.TakeSend(offer.id);
    const int local = from - roster_.local().first_rank;
    recv.seats[local] = std::move(send.seats[local]);
    recv.seats[local].port->Begin({});
    roll_call_.Drop(send);
  }

  if (moves) {
    recv.seats[to - roster_.local().first_rank].port->Begin(*outcome);
    return MovePair(recv, offer.id, from, to, engine);
  }
  if (outcome.ok()) {
    recv.engine = Engine::kCpu;
    End(recv, absl::StatusCode::kOk, now, [&](int /*rank*/, Port& port) {
      port.Answer(*outcome, offer.input.value_or(Bytes()));
    });
  } else {
    FailCall(recv, outcome.status(), now);
  }
  roll_call_.Drop(recv);
}

void Epoch::MovePair(Call& call, int64_t id, int from, int to, Engine engine) {
  Plan plan = MakePairPlan(roster_, from, to, InputBytesOf(*call.table[from]));
  std::vector<int> workers = {roster_.members[from].worker,
                              roster_.members[to].worker};
  call.engine = engine;
  if (engine == Engine::kCpu)
    return PairLane(workers[0], workers[1]).Add(call, std::move(plan));
  if (workers[0] == workers[1]) workers.pop_back();
  Nccl().Add(call, std::move(plan), {{.number = id}, from}, std::move(workers));
}

void Epoch::On(int worker, const Receipt& receipt, absl::Time now) {
  Call* send = mailroom_.TakeSend(receipt.id);
  if (send == nullptr || !IsOn(worker, *send->partner)) {
    return Reject(worker, "a receipt for no offer", now);
  }
  int from = roster_.local().first_rank;
  while (send->table[from] == nullptr) ++from;
  const bool sound = receipt.engine == Engine::kNone
                         ? send->inputs[from].has_value()
                         : InputBytesOf(*send->table[from]) > 0 &&
                               (receipt.engine == Engine::kCpu ||
                                TakesNccl(roster_, send->table));
  if (receipt.error.ok() && !sound)
    return Reject(worker, "a receipt for the wrong engine", now);
  send->agreed = now;
  if (!receipt.error.ok()) {
    FailCall(*send, receipt.error, now);
  } else if (receipt.engine == Engine::kNone) {
    send->engine = Engine::kCpu;
    End(*send, absl::StatusCode::kOk, now,
        [](int /*rank*/, Port& port) { port.Answer({}, {}); });
  } else {
    send->missing_rows = 0;
    send->seats[from - roster_.local().first_rank].port->Begin({});
    MovePair(*send, receipt.id, from, *send->partner, receipt.engine);
    // It has arrived, as far as an inquest is concerned.
    send->table[*send->partner] = send->table[from];
    return;
  }
  roll_call_.Drop(*send);
}

}  // namespace muster::collectives
