#include "client/session/call_table.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/limits.h"
#include "collectives/base/text.h"

namespace muster::client {
namespace {

// The error of a call that its daemon may not have stopped working on.
absl::Status Abandon(Call& call, const absl::Status& error) {
  if (!call.Abandon()) return error;
  return collectives::Extended(
      error,
      "\n  The daemon's work on the GPU has not stopped, and may still write "
      "to this call's outputs that are from Empty. Do not use them again.");
}

}  // namespace

void CallTable::OnJoined(const v1::Joined& joined) {
  position_ = {joined.rank(), joined.size(), joined.epoch(),
               joined.committed()};
  members_.assign(joined.members().begin(), joined.members().end());
  inline_bytes_ = joined.inline_bytes();
}

absl::Status CallTable::ErrorOf(const Subgroup* subgroup) const {
  connection_.mutex.AssertHeld();
  if (connection_.closing() || (subgroup != nullptr && subgroup->closed))
    return Closed();
  const absl::Status& error = connection_.error();
  if (error.ok() || subgroup == nullptr) return error;
  const std::vector<int> lost = RanksAtFault(error);
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(subgroup->ranks); ++rank) {
    if (std::count(lost.begin(), lost.end(), subgroup->ranks[rank]) > 0)
      ranks.push_back(rank);
  }
  return collectives::Fault(error.code(), error.message(), ranks);
}

void CallTable::Send(const std::shared_ptr<Call>& call, v1::Request& request) {
  if (const absl::Status error = Admit(*call); !error.ok()) {
    // A commit on a group that is already broken is false, without a vote.
    const bool is_false =
        call->is_commit() && !absl::IsFailedPrecondition(error);
    End(*call, is_false ? absl::OkStatus() : error);
    return connection_.Notify();
  }
  call->group_size = call->subgroup
                         ? static_cast<int>(call->subgroup->ranks.size())
                         : position_.size;
  request.mutable_call()->set_id(Add(call));
  sites_.Describe(call->site, *request.mutable_call());
  call->Send(call->subgroup ? call->subgroup->inline_bytes : inline_bytes_,
             request);
  if (call->launched) Report(*call, CheckEvent::kLaunched);
}

uint64_t CallTable::Add(const std::shared_ptr<Call>& call) {
  connection_.mutex.AssertHeld();
  call->id = connection_.NewId();
  calls_[call->id] = call;
  return call->id;
}

absl::Status CallTable::Admit(const Call& call) {
  absl::Status error = ErrorOf(call.subgroup.get());
  if (!holds_any()) return error;
  held_.erase(&call);
  if (outdated_.erase(&call) > 0) {
    const auto breakage = breakages_.find(call.order);
    if (breakage != breakages_.end()) error.Update(breakage->second);
    error.Update(absl::CancelledError(
        "Abort: this replica called Reform while the call waited for its turn "
        "at a buffer."));
  }
  if (!holds_any()) breakages_.clear();
  return error;
}

void CallTable::Cancel(const Call& call) {
  connection_.mutex.AssertHeld();
  if (held_.contains(&call)) {
    return Abort(call.subgroup.get(),
                 "it cancelled a call that waited for its turn at a buffer");
  }
  v1::Request request;
  request.mutable_cancel()->set_call(call.id);
  connection_.Send(request);
}

void CallTable::Abort(const Subgroup* subgroup, absl::string_view reason) {
  connection_.mutex.AssertHeld();
  v1::Request request;
  request.mutable_abort()->set_reason(
      collectives::Printable(reason, collectives::kMaxReasonBytes));
  request.mutable_abort()->set_group(KeyOf(subgroup));
  connection_.Send(request);
}

void CallTable::Report(Call& check, CheckEvent event) {
  connection_.mutex.AssertHeld();
  check.launched = true;
  if (check.id == 0) return;  // It is held, or was never sent.
  if (event == CheckEvent::kOverdue) return SendOverdue(check.id);
  v1::Request request;
  v1::Progress& progress = *request.mutable_progress();
  progress.set_call(check.id);
  progress.set_group(KeyOf(check.subgroup.get()));
  progress.set_finished(event == CheckEvent::kFinished);
  connection_.Send(request);
}

void CallTable::ReportOverdue(Claim::Order order) {
  connection_.mutex.AssertHeld();
  uint64_t oldest = UINT64_MAX;
  for (const auto& [id, call] : calls_) {
    if (call->order == order) oldest = std::min(oldest, id);
  }
  if (oldest != UINT64_MAX) SendOverdue(oldest);
}

void CallTable::SendOverdue(uint64_t id) {
  v1::Request request;
  request.mutable_cancel()->set_call(id);
  request.mutable_cancel()->set_overdue(true);
  connection_.Send(request);
}

std::vector<uint64_t> CallTable::Awaited() const {
  absl::flat_hash_set<Claim::Order> awaited_orders;
  for (const Call* held : held_) {
    if (held->waiters > 0) awaited_orders.insert(held->order);
  }
  std::vector<uint64_t> ids;
  for (const auto& [id, call] : calls_) {
    if (call->in_background) continue;
    if (call->waiters > 0 || awaited_orders.contains(call->order))
      ids.push_back(id);
  }
  return ids;
}

void CallTable::OnReply(const v1::Reply& reply) {
  connection_.mutex.AssertHeld();
  switch (reply.kind_case()) {
    case v1::Reply::kGroupOpened:
      return OnOpened(reply.group_opened());
    case v1::Reply::kPlanned:
      return OnPlanned(reply.planned());
    case v1::Reply::kPull:
      return OnPull(reply.pull());
    case v1::Reply::kOutput:
      return OnOutput(reply.output(), reply.data());
    case v1::Reply::kArea:
      return folds_.OnArea(reply.area());
    case v1::Reply::kFold:
      return OnFold(reply.fold());
    case v1::Reply::kDone:
      return OnDone(reply.done(), reply.data());
    default:
      return;  // Also one from a later release, which is safe to ignore.
  }
}

void CallTable::OnLost() {
  connection_.mutex.AssertHeld();
  for (const auto& [id, call] : std::exchange(calls_, {})) {
    const absl::Status error =
        call->subgroup ? ErrorOf(call->subgroup.get()) : connection_.error();
    Finish(*call,
           connection_.daemon_may_wake() ? Abandon(*call, error) : error);
  }
}

void CallTable::OnOpened(const v1::GroupOpened& opened) {
  Call* call = FindLive(opened.call());
  if (call == nullptr) return;
  const auto subgroup = std::make_shared<Subgroup>();
  subgroup->key = opened.group();
  subgroup->epoch = position_.epoch;
  subgroup->rank = opened.rank();
  subgroup->ranks.assign(opened.ranks().begin(), opened.ranks().end());
  for (const int rank : opened.ranks()) {
    if (rank >= 0 && rank < std::ssize(members_))
      subgroup->members.push_back(members_[rank]);
  }
  subgroup->inline_bytes = opened.inline_bytes();
  call->subgroup = subgroup;
}

void CallTable::OnPlanned(const v1::Planned& planned) {
  Call* call = FindLive(planned.call());
  if (call == nullptr) return;
  call->planned = true;
  GiveUpIf(call->Adopt(planned.outcome()), *call);
  if (!call->is_check()) return;
  const auto entry = calls_.extract(planned.call());
  Finish(*call, call->status);
}

void CallTable::OnPull(const v1::Pull& pull) {
  v1::Request answer;
  answer.mutable_input();
  if (Call* call = FindLive(pull.call())) {
    GiveUpIf(
        call->ReadInput(pull, connection_.StagingFrom(pull.staging_offset()),
                        *answer.mutable_data()),
        *call);
  }
  connection_.Send(answer);
}

void CallTable::OnOutput(const v1::Output& output, const std::string& data) {
  if (Call* call = FindLive(output.call())) {
    GiveUpIf(
        call->WriteOutput(
            output, output.has_staging_offset()
                        ? connection_.StagingFrom(output.staging_offset())
                        : absl::Span<const std::byte>(
                              reinterpret_cast<const std::byte*>(data.data()),
                              data.size())),
        *call);
  }
  if (!output.has_staging_offset()) return;
  v1::Request answer;
  answer.mutable_taken();
  connection_.Send(answer);
}

void CallTable::OnFold(const v1::Fold& fold) {
  Call* call = FindLive(fold.call());
  const absl::Status started = folds_.Start(fold, call);
  if (call != nullptr) GiveUpIf(started, *call);
}

void CallTable::OnDone(const v1::Done& done, const std::string& data) {
  const auto entry = calls_.extract(done.call());
  if (entry.empty()) return;
  Call& call = *entry.mapped();
  if (done.has_outcome()) {
    GiveUpIf(call.Adopt(done.outcome()), call);
    if (call.status.ok()) GiveUpIf(call.WriteWholeOutput(data), call);
  }
  if (!done.has_error() && call.status.ok()) GiveUpIf(call.Complete(), call);
  const absl::Status status =
      done.has_error() ? Decode(done.error()) : call.status;
  Finish(call, done.still_running() ? Abandon(call, status) : status);
}

Call* CallTable::FindLive(uint64_t id) const {
  const auto found = calls_.find(id);
  if (found == calls_.end() || !found->second->status.ok()) return nullptr;
  return found->second.get();
}

// The other replicas count on this one's part, so its failure breaks the group.
// The Abort goes ahead of any answer that the call can no longer give properly.
void CallTable::GiveUpIf(const absl::Status& error, Call& call) {
  if (error.ok()) return;
  const int rank = call.subgroup ? call.subgroup->rank : position_.rank;
  call.status = collectives::Fault(
      absl::StatusCode::kCancelled,
      absl::StrCat("Abort: rank ", rank, " cannot go on: ",
                   collectives::Printable(error.message(),
                                          collectives::kMaxReasonBytes)),
      {rank});
  Abort(call.subgroup.get(), error.message());
}

void CallTable::Finish(Call& call, const absl::Status& status) {
  folds_.Forget(call);
  if (absl::IsUnavailable(status)) ++losses_;
  if (status.ok() && call.facts().verdict && call.is_commit() &&
      call.subgroup == nullptr)
    ++position_.committed;
  if (holds_any() &&
      (absl::IsUnavailable(status) || absl::IsCancelled(status) ||
       absl::IsDeadlineExceeded(status))) {
    breakages_[call.order] = status;
  }
  End(call, status);
}

void CallTable::End(Call& call, const absl::Status& status) {
  call.status = status;
  call.ReleaseMemory();
  on_release_();
  call.done = true;
  for (const std::function<void()>& notify : call.on_done) notify();
}

}  // namespace muster::client
