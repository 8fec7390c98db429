#include "client/strategy/replica_threads.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/os/fork_guard.h"
#include "client/os/interruption.h"
#include "client/session/session.h"
#include "cluster/spec/device.h"
#include "collectives/base/errors.h"
#include "collectives/base/status_macros.h"

namespace muster {
namespace {

thread_local ReplicaContext* current_replica = nullptr;

}  // namespace

ReplicaContext* ReplicaContext::Current() { return current_replica; }

absl::Status ReplicaContext::Meet(const internal::MergeRequest& request) {
  return threads_.Merge(*this, request);
}

namespace client {
namespace {

// Calls the user's code. An error that names no rank yet becomes `rank`'s.
absl::Status Attempt(int rank, absl::FunctionRef<absl::Status()> code) {
  absl::Status status = CatchExceptions(code);
  if (status.ok() || !RanksAtFault(status).empty()) return status;
  absl::Status blamed = collectives::Fault(
      status.code(), absl::StrCat("Rank ", rank, " failed: ", status.message()),
      {rank});
  status.ForEachPayload([&](absl::string_view type, const absl::Cord& payload) {
    if (!blamed.GetPayload(type)) blamed.SetPayload(type, payload);
  });
  return blamed;
}

}  // namespace

absl::Status CatchExceptions(absl::FunctionRef<absl::Status()> code) {
  try {
    return code();
  } catch (const std::exception& exception) {
    return absl::UnknownError(absl::StrCat("it threw: ", exception.what()));
  } catch (...) {
    return absl::UnknownError("it threw an exception");
  }
}

ReplicaThreads::ReplicaThreads(Attachment attachment)
    : placement_(attachment.placement),
      generation_(ForkGeneration()),
      attachment_(std::move(attachment)),
      members_(local_size()) {
  for (int local = 0; local < local_size(); ++local) {
    Member& member = members_[local];
    member.context.reset(
        new ReplicaContext(*this, local, std::move(attachment_->work[local])));
    member.thread = std::thread([this, &member] {
      current_replica = member.context.get();
      const MutexLock lock(mutex_);
      Serve(member, [this] {
        mutex_.AssertHeld();
        return closing_;
      });
    });
  }
}

void ReplicaThreads::Close() {
  if (generation_ != ForkGeneration()) return;
  const std::lock_guard lead(lead_);
  if (!attachment_) return;
  broken_ = absl::FailedPreconditionError("The strategy has been destroyed.");
  {
    const MutexLock lock(mutex_);
    closing_ = true;
  }
  changed_.NotifyAll();
  for (Member& member : members_) {
    member.thread.join();
    member.context.reset();
  }
  attachment_.reset();
}

absl::StatusOr<std::string> ReplicaThreads::CanonicalDevice(
    absl::string_view device) const {
  absl::StatusOr<cluster::DeviceName> name = cluster::DeviceName::Parse(device);
  for (const DeviceScope* scope = DeviceScope::Innermost();
       scope != nullptr && name.ok(); scope = scope->outer_) {
    const absl::StatusOr<cluster::DeviceName> outer =
        cluster::DeviceName::Parse(scope->device_);
    name = outer.ok() ? name->Within(*outer) : outer;
  }
  if (!name.ok()) return name.status();
  return name->Canonical(placement_.worker);
}

absl::Status ReplicaThreads::Lead(Function function,
                                  std::optional<CallSite> run) {
  if (generation_ != ForkGeneration()) {
    return absl::FailedPreconditionError(
        "A strategy belongs to the process that made it, and this is a forked "
        "child.");
  }
  if (current_replica != nullptr) {
    return absl::FailedPreconditionError(
        "This needs cross-replica context. Inside Run, use the replica's "
        "group, or MergeCall.");
  }
  const std::unique_lock lead(lead_, std::try_to_lock);
  if (!lead) {
    return absl::FailedPreconditionError(
        "Another thread is using the strategy.");
  }
  if (!broken_.ok()) return broken_;

  const bool outermost = depth_++ == 0;
  steps_ += outermost ? 1 : 0;
  absl::Status error;
  Dispatch([&](ReplicaContext& replica) {
    const DeviceScope scope(placement_.devices[replica.local_rank()]);
    Group& group = replica.group();
    Session& session = *group.session_;
    const int64_t losses = session.losses();
    absl::Status status =
        Attempt(replica.rank(), [&] { return function(replica); });
    if (status.ok() && run) {
      status = group.Barrier({.name = "the end of Run"}, *run);
    }
    if (status.ok()) return;
    const bool ends_run = run || outermost;
    // Before the closing, which gives the others errors of their own.
    {
      const MutexLock lock(mutex_);
      if (ends_run && failure_.error.ok())
        failure_ = {status, session.losses() > losses};
      error.Update(failure_.error.ok() ? status : failure_.error);
    }
    if (ends_run) session.Close(*group.subgroup_, /*failed=*/true);
  });
  if (outermost && !error.ok()) error = Recover();
  --depth_;
  return error;
}

absl::Status ReplicaThreads::Recover() {
  Failure failure;
  {
    const MutexLock lock(mutex_);
    std::swap(failure, failure_);
  }
  std::vector<Group>& control = attachment_->control;
  // Whoever never came is not to be waited for a second time.
  if (absl::IsDeadlineExceeded(failure.error)) {
    control.front().Abort(failure.error.message());
    return broken_ = failure.error;
  }
  std::vector<FailureExchange> exchanges(local_size());
  Dispatch([&](ReplicaContext& replica) {
    const int local = replica.local_rank();
    FailureExchange& exchange = exchanges[local] = ExchangeFailures(
        control[local], failure, {steps_, members_[local].updates});
    if (!exchange.obstacle.ok()) return;
    absl::StatusOr<Group> fresh = MakeWorkGroup(control[local]);
    exchange.obstacle = fresh.status();
    const MutexLock lock(mutex_);
    if (fresh.ok()) std::swap(replica.group_, *fresh);
  });
  for (const FailureExchange& exchange : exchanges)
    broken_.Update(exchange.obstacle);
  return exchanges.front().cause;
}

void ReplicaThreads::Dispatch(absl::FunctionRef<void(ReplicaContext&)> task) {
  Round round = {task};
  const MutexLock lock(mutex_);
  for (Member& member : members_) member.next = &round;
  for (;;) {
    changed_.NotifyAll();
    while (round.finished + round.merging < local_size()) {
      if (!changed_.Wait(mutex_, Interruption::kPeriod) &&
          Interruption::HasCome(mutex_))
        AbortAll();
    }
    if (round.merging == 0) return;
    std::vector<Merger*> mergers;
    for (Member& member : members_) {
      if (member.merger == nullptr) continue;
      mergers.push_back(std::exchange(member.merger, nullptr));
    }
    round.merging = 0;
    absl::Status verdict;
    {
      const MutexUnlock unlock(mutex_);
      verdict = RunMerge(mergers);
    }
    for (Merger* merger : mergers) merger->verdict = verdict;
  }
}

// The control groups too, so that no exchange of failures waits for other
// processes.
void ReplicaThreads::AbortAll() {
  for (int local = 0; local < local_size(); ++local) {
    members_[local].context->group().Abort("it was interrupted");
    attachment_->control[local].Abort("it was interrupted");
  }
}

absl::Status ReplicaThreads::RunMerge(
    const std::vector<Merger*>& mergers) const {
  if (std::cmp_not_equal(mergers.size(), local_size())) {
    return absl::UnavailableError("A replica has failed in its MergeCall.");
  }
  const internal::MergeRequest& first = mergers.front()->request;
  std::vector<void*> slots;
  for (const Merger* merger : mergers) {
    if (merger->request.slot_type != first.slot_type) {
      const int rank = placement_.ranks[slots.size()];
      return collectives::Fault(
          absl::StatusCode::kInvalidArgument,
          absl::StrCat("Type mismatch in MergeCall: the argument or the result "
                       "of rank ",
                       rank, " has another type than that of rank ",
                       placement_.ranks.front(), "."),
          {rank});
    }
    slots.push_back(merger->request.slot);
  }
  return Attempt(placement_.ranks.front(), [&] { return first.merge(slots); });
}

absl::Status ReplicaThreads::Merge(ReplicaContext& replica,
                                   const internal::MergeRequest& request) {
  if (current_replica != &replica) {
    return absl::FailedPreconditionError(
        "MergeCall needs replica context, on the replica's own thread.");
  }
  // The roll call finds a replica that is in another call, or has ended.
  MUSTER_RETURN_IF_ERROR(
      replica.group().Barrier({.name = "MergeCall"}, request.site));
  Merger merger = {request};
  Member& member = members_[replica.local_rank()];
  const MutexLock lock(mutex_);
  member.merger = &merger;
  ++member.round->merging;
  changed_.NotifyAll();
  Serve(member, [&] { return merger.verdict.has_value(); });
  return *merger.verdict;
}

void ReplicaThreads::Serve(Member& member, absl::FunctionRef<bool()> done) {
  for (;;) {
    while (member.next == nullptr && !done()) changed_.Wait(mutex_);
    if (member.next == nullptr) return;
    Round& round = *std::exchange(member.next, nullptr);
    Round* const outer = std::exchange(member.round, &round);
    {
      const MutexUnlock unlock(mutex_);
      round.task(*member.context);
    }
    member.round = outer;
    ++round.finished;
    changed_.NotifyAll();
  }
}

}  // namespace client
}  // namespace muster
