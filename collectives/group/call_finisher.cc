#include "collectives/group/call_finisher.h"

#include <algorithm>
#include <memory>

#include "collectives/base/errors.h"

namespace muster::collectives {

void CallFinisher::Succeed(Call& call, absl::Time now, Tell tell) {
  ++completed_[static_cast<int>(call.engine)];
  for (int local = 0; local < view_.local().size(); ++local)
    SucceedFor(call, local, now, tell);
  roll_call_.Drop(call);
}

void CallFinisher::SucceedIfFinished(Call& call, absl::Time now) {
  bool goes_on = false;
  for (int local = 0; local < view_.local().size(); ++local) {
    const auto& buffers = call.participants[local].buffers;
    if (buffers != nullptr && buffers->progress() != Progress::kFinished) {
      goes_on = true;
    } else {
      SucceedFor(call, local, now,
                 [](int /*rank*/, CallBuffers& its) { its.Finish(); });
    }
  }
  if (goes_on) return;
  ++completed_[static_cast<int>(call.engine)];
  roll_call_.Drop(call);
}

void CallFinisher::SucceedFor(Call& call, int local, absl::Time now,
                              Tell tell) {
  End(call, local, absl::StatusCode::kOk, now,
      [&](int rank, CallBuffers& buffers) {
        tell(rank, buffers);
        last_errors_.NoteSuccess(view_.ToWorld(rank),
                                 call.participants[local].arrived);
      });
}

void CallFinisher::Fail(Call& call, const absl::Status& error, absl::Time now) {
  const bool launched = std::any_of(
      call.table.begin(), call.table.end(),
      [](const auto& each) { return each != nullptr && each->launched_early; });
  const absl::Status told = launched ? NoteLaunchError(error) : error;
  if (std::any_of(call.participants.begin(), call.participants.end(),
                  [](const auto& each) { return each.buffers != nullptr; })) {
    recorder_.NoteFailure(view_, told, launched || !IsRefusal(error));
  }
  for (int local = 0; local < view_.local().size(); ++local) {
    End(call, local, error.code(), now, [&](int rank, CallBuffers& buffers) {
      buffers.Fail(NoteError(rank, call.table[rank]->collective,
                             call.participants[local].asynchronous, told, now));
    });
  }
}

void CallFinisher::TurnAway(int rank, const Submission& submission,
                            const absl::Status& error, absl::Time now) {
  const Descriptor& descriptor = submission.descriptor;
  const absl::Status told =
      descriptor.launched_early ? NoteLaunchError(error) : error;
  if (!broken_) recorder_.NoteFailure(view_, told, !IsRefusal(error));
  submission.TurnAway(NoteError(rank, descriptor.collective,
                                submission.asynchronous, told, now));
}

absl::Status CallFinisher::NoteLaunchError(const absl::Status& error) {
  if (broken_) return error;
  launch_error_.Update(
      IsRefusal(error)
          ? Extended(error,
                     "\n  The call was launched without a wait for its roll "
                     "call, so the group is broken.")
          : error);
  return IsRefusal(error) ? launch_error_ : error;
}

void CallFinisher::End(Call& call, int local, absl::StatusCode code,
                       absl::Time now, Tell tell) {
  const std::shared_ptr<CallBuffers> buffers = roll_call_.Release(call, local);
  if (buffers == nullptr) return;
  const int rank = view_.RankOfLocal(local);
  tell(rank, *buffers);
  const Descriptor& descriptor = *call.table[rank];
  recorder_.Record({view_.name, view_.epoch, rank,
                    CallSummary(descriptor, call.instance),
                    call.participants[local].arrived, now, code, call.engine,
                    descriptor.shape_only ? 0 : BytesOf(descriptor.inputs),
                    view_.key, call.instance, call.agreed, view_.ToWorld(rank),
                    InputsSummary(descriptor.inputs)});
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
