#include "collectives/group/call_finisher.h"

#include <memory>

#include "collectives/base/errors.h"

namespace muster::collectives {

void CallFinisher::Succeed(Call& call, absl::Time now, Tell tell) {
  ++completed_[static_cast<int>(call.engine)];
  End(call, absl::StatusCode::kOk, now, [&](int rank, CallBuffers& buffers) {
    tell(rank, buffers);
    last_errors_.NoteSuccess(view_.ToWorld(rank),
                             call.participants[view_.LocalOf(rank)].arrived);
  });
  roll_call_.Drop(call);
}

void CallFinisher::Fail(Call& call, const absl::Status& error, absl::Time now) {
  End(call, error.code(), now, [&](int rank, CallBuffers& buffers) {
    buffers.Fail(NoteError(rank, call.table[rank]->collective,
                           call.participants[view_.LocalOf(rank)].asynchronous,
                           error, now));
  });
}

void CallFinisher::TurnAway(int rank, const Submission& submission,
                            const absl::Status& error, absl::Time now) {
  submission.TurnAway(NoteError(rank, submission.descriptor.collective,
                                submission.asynchronous, error, now));
}

void CallFinisher::End(Call& call, absl::StatusCode code, absl::Time now,
                       Tell tell) {
  for (int local = 0; local < view_.local().ranks; ++local) {
    const std::shared_ptr<CallBuffers> buffers =
        roll_call_.Release(call, local);
    if (buffers == nullptr) continue;
    const int rank = view_.RankOfLocal(local);
    tell(rank, *buffers);
    recorder_.Record({view_.name, view_.epoch, rank,
                      CallSummary(*call.table[rank], call.instance),
                      call.participants[local].arrived, now, code, call.engine,
                      InputBytesOf(*call.table[rank]), view_.key, call.instance,
                      call.agreed});
  }
}

absl::Status CallFinisher::NoteError(int rank, Collective collective,
                                     bool asynchronous,
                                     const absl::Status& error,
                                     absl::Time now) {
  using Kind = LastErrors::Kind;
  const bool creation = collective == Collective::kSubgroup;
  const bool refused = creation && (absl::IsInvalidArgument(error) ||
                                    absl::IsResourceExhausted(error));
  const absl::Status cause = CauseOf(view_, error);
  // Other errors leave the replica free to go on.
  if (absl::IsUnavailable(error) || (broken_ && !refused)) {
    Kind kind =
        broken_ || !departures_.disorder().ok() ? Kind::kLoss : Kind::kLeaving;
    if (!absl::IsUnavailable(error)) kind = Kind::kGivenUp;
    last_errors_.Note(view_.ToWorld(rank), cause, kind, asynchronous, now);
  }
  if (!creation || view_.parent == nullptr) return error;
  // The replica has made that call on the parent.
  return Fault(error.code(), error.message(),
               view_.parent->MembersAmong(RanksAtFault(cause)));
}

}  // namespace muster::collectives
