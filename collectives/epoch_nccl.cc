// A GroupState's calls that go over NCCL.

#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "collectives/gpu/engine_choice.h"
#include "collectives/gpu/nccl_engine.h"
#include "collectives/group_state.h"
#include "collectives/mismatch.h"

namespace muster::collectives {

NcclEngine& GroupState::Nccl() {
  if (nccl_ == nullptr)
    nccl_ = std::make_unique<NcclEngine>(view_, outbox_, *gpus_);
  return *nccl_;
}

// Replicas hear of it too, as a daemon that the SDK started logs only errors.
void GroupState::NoteHint(const Call& call) {
  if (call.table[0]->hint != Hint::kNccl) return;
  const auto [excuse, is_new] = excuses_.insert(WhyNotNccl(view_, call.table));
  if (!is_new) return;
  const std::string message = absl::StrCat(
      Title(view_, *call.table[0], call.instance),
      " has the hint \"nccl\", but takes the CPU engine: ", *excuse, ".");
  outbox_.Log(message);
  if (view_.self == 0) call.participants[0].buffers->Warn(message);
}

void GroupState::MoveByNccl(Call& call, Plan plan) {
  std::vector<int> workers(view_.num_workers());
  std::iota(workers.begin(), workers.end(), 0);
  Nccl().Add(call, std::move(plan), {call.instance}, std::move(workers));
}

bool GroupState::AdvanceNccl(absl::Time now) {
  bool progressed = nccl_->Advance(now);
  // A communicator needs every worker, and one whose replicas have left may
  // never connect. Sends between the others go on without it.
  if (nccl_->connected() || !error_.ok()) {
    progressed |= !matched_.empty();
    for (const Matched& pair : std::exchange(matched_, {})) {
      Accept(pair.send_request, *pair.recv, pair.outcome,
             error_.ok() ? EngineKind::kNccl : EngineKind::kCpu, now);
    }
  }
  while (Call* call = nccl_->TakeFinished()) {
    End(*call, absl::StatusCode::kOk, now,
        [](int /*rank*/, CallBuffers& buffers) { buffers.Finish(); });
    roll_call_.Drop(*call);
    progressed = true;
  }
  const absl::Status& failure = nccl_->error();
  if (failure.ok() || (!error_.ok() && !nccl_->has_calls())) return progressed;

  // NCCL may see a peer's death before the links do, and cannot say whose.
  constexpr absl::Duration kGrace = absl::Milliseconds(250);
  if (!nccl_failed_) nccl_failed_ = now;
  if (now - *nccl_failed_ < kGrace) return progressed;
  Break(Blame(absl::StatusCode::kUnavailable, "Peer lost",
              view_.RanksOn(view_.self),
              absl::StrCat("cannot go on, as NCCL has stopped on ",
                           view_.local().task, ": ",
                           absl::StripSuffix(failure.message(), "."))),
        now);
  return true;
}

void GroupState::On(int worker, const NcclId& nccl, absl::Time now) {
  if (!view_.why_not_nccl.empty() || !Nccl().Receive(worker, nccl)) {
    Reject(worker, "an NCCL id out of turn", now);
  }
}

void GroupState::On(int worker, const NcclVote& vote, absl::Time now) {
  if (!view_.why_not_nccl.empty() || !Nccl().Receive(worker, vote)) {
    Reject(worker, "a vote on no NCCL call", now);
  }
}

}  // namespace muster::collectives
