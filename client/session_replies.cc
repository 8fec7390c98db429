// What a Session does with its daemon's replies, and with their absence. All of
// it runs on the driving thread, under the lock.

#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/gpu/gpu_call.h"
#include "client/session.h"
#include "cluster/stderr_writer.h"
#include "collectives/fault.h"
#include "collectives/limits.h"

namespace muster::client {
namespace {

// After this many, other threads get a turn at the lock.
constexpr int kMostRepliesAtOnce = 16;

absl::Status Decode(const v1::Error& error) {
  return collectives::FaultFromWire(error.code(), error.message(),
                                    error.ranks());
}

}  // namespace

void Session::ReadReplies() {
  const absl::Time now = cluster::MonotonicNow();
  clock_.Advance(now);
  for (int count = 0; count < kMostRepliesAtOnce && error_.ok(); ++count) {
    const absl::StatusOr<bool> received = channel_->Receive(reply_);
    if (!received.ok()) return LoseDaemon(received.status().message());
    if (!*received) break;
    heard_ = clock_.awake();
    Handle(reply_);
    if (!reply_.has_pull() && !reply_.has_output()) changed_.notify_all();
  }
  if (!error_.ok()) return;
  if (clock_.awake() - heard_.value_or(absl::ZeroDuration()) > silence_limit_) {
    frozen_ = true;
    LoseDaemon(absl::StrCat("has been silent for ",
                            collectives::FormatSeconds(silence_limit_),
                            "; it is frozen or cut off"));
  } else if (closing_by_ && now >= *closing_by_) {
    frozen_ = true;
    LoseDaemon("did not answer when this replica left");
  }
}

void Session::Handle(v1::Reply& reply) {
  switch (reply.kind_case()) {
    case v1::Reply::kJoined:
      return OnJoined(reply.joined());
    case v1::Reply::kGroupOpened:
      return OnOpened(reply.group_opened());
    case v1::Reply::kPlanned:
      return OnPlanned(reply.planned());
    case v1::Reply::kPull:
      return OnPull(reply.pull());
    case v1::Reply::kOutput:
      return OnOutput(reply.output(), reply.data());
    case v1::Reply::kDone:
      return OnDone(reply.done(), reply.data());
    case v1::Reply::kWaiting:
      return cluster::WriteToStderr(
          absl::StrCat("muster: ", reply.waiting().text(), "\n"));
    case v1::Reply::kJoiners:
      joiners_ = reply.joiners().count();
      ++counts_answered_;
      return;
    case v1::Reply::kPulse: {
      silence_limit_ = absl::Seconds(reply.pulse().timeout_seconds());
      ReleaseUnusedBuffers();  // Calls may never cease to be in flight.
      v1::Request answer;
      answer.mutable_pulse();
      return Send(answer);
    }
    case v1::Reply::kShared:
      share_results_[reply.shared().buffer()] =
          reply.shared().has_error()
              ? absl::StatusOr<std::string>(Decode(reply.shared().error()))
              : reply.shared().memory_handle();
      return;
    case v1::Reply::kDismissed:
      return LoseDaemon(absl::StrCat("has ended the session (",
                                     reply.dismissed().error().message(), ")"));
    case v1::Reply::KIND_NOT_SET:
      return;  // Something from a later release, which is safe to ignore.
  }
}

void Session::OnJoined(const v1::Joined& joined) {
  --joins_unanswered_;
  if (joined.has_error()) {
    join_result_ = Decode(joined.error());
    return;
  }
  joined_ = joined;
  place_ = {joined.rank(), joined.size(), joined.epoch(), joined.committed()};
  join_result_ = absl::OkStatus();
}

void Session::OnOpened(const v1::GroupOpened& opened) {
  Call* call = FindLive(opened.call());
  if (call == nullptr) return;
  const auto subgroup = std::make_shared<Subgroup>();
  subgroup->key = opened.group();
  subgroup->epoch = place_.epoch;
  subgroup->rank = opened.rank();
  subgroup->ranks.assign(opened.ranks().begin(), opened.ranks().end());
  subgroup->inline_bytes = opened.inline_bytes();
  call->subgroup = subgroup;
}

void Session::OnPlanned(const v1::Planned& planned) {
  Call* call = FindLive(planned.call());
  if (call == nullptr) return;
  GiveUp(*call, call->Adopt(planned.outcome()));
  if (call->gpu == nullptr || !call->status.ok()) return;
  GiveUp(*call,
         call->gpu->Announce(*gpu_link_, call->id,
                             [this](v1::Request& request) { Send(request); }));
}

void Session::OnPull(const v1::Pull& pull) {
  v1::Request answer;
  answer.mutable_input();
  if (Call* call = FindLive(pull.call())) {
    GiveUp(*call, call->Supply(pull, StagingFrom(pull.staging_offset()),
                               *answer.mutable_data()));
  }
  Send(answer);
}

void Session::OnOutput(const v1::Output& output, const std::string& data) {
  if (Call* call = FindLive(output.call())) {
    GiveUp(*call,
           call->Take(output,
                      output.has_staging_offset()
                          ? StagingFrom(output.staging_offset())
                          : absl::Span<const std::byte>(
                                reinterpret_cast<const std::byte*>(data.data()),
                                data.size())));
  }
  if (!output.has_staging_offset()) return;
  v1::Request answer;
  answer.mutable_taken();
  Send(answer);
}

void Session::OnDone(const v1::Done& done, const std::string& data) {
  const auto entry = calls_.extract(done.call());
  if (entry.empty()) return;
  Call& call = *entry.mapped();
  if (done.has_outcome()) {
    GiveUp(call, call.Adopt(done.outcome()));
    if (call.status.ok()) GiveUp(call, call.TakeWhole(data));
  }
  if (!done.has_error() && call.status.ok()) GiveUp(call, call.Complete());
  Finish(call, done.has_error() ? Decode(done.error()) : call.status);
}

Call* Session::FindLive(uint64_t id) const {
  const auto found = calls_.find(id);
  if (found == calls_.end() || !found->second->status.ok()) return nullptr;
  return found->second.get();
}

absl::Span<std::byte> Session::StagingFrom(int64_t offset) const {
  if (channel_->staging() == nullptr || offset < 0 ||
      offset > proto::kStagingBytes) {
    return {};
  }
  return {channel_->staging() + offset,
          static_cast<size_t>(proto::kStagingBytes - offset)};
}

// The other replicas count on this one's part, so its failure breaks the group.
// The Abort goes ahead of any answer that the call can no longer give properly.
void Session::GiveUp(Call& call, const absl::Status& error) {
  if (error.ok()) return;
  const int rank = call.subgroup ? call.subgroup->rank : place_.rank;
  call.status = collectives::Fault(
      absl::StatusCode::kCancelled,
      absl::StrCat("Abort: rank ", rank, " cannot go on: ",
                   collectives::Printable(error.message(),
                                          collectives::kMaxReasonBytes)),
      {rank});
  SendAbort(call.subgroup.get(), error.message());
}

void Session::Finish(Call& call, const absl::Status& status) {
  eager_bytes_ -= call.eager_bytes;
  if (absl::IsUnavailable(status)) ++losses_;
  if (status.ok() && call.verdict && call.is_commit && call.subgroup == nullptr)
    ++place_.committed;
  if (!(unsent_.empty() && outdated_.empty()) &&
      (absl::IsUnavailable(status) || absl::IsCancelled(status) ||
       absl::IsDeadlineExceeded(status))) {
    breakages_[call.order] = status;
  }
  End(call, status);
}

void Session::End(Call& call, const absl::Status& status) {
  call.status = status;
  if (call.gpu != nullptr) call.gpu->Release(*gpu_link_);
  call.ReleaseMemory();
  held_.Recheck();
  call.done = true;
  for (const std::function<void()>& notify : call.on_done) notify();
}

void Session::LoseDaemon(absl::string_view how) {
  const std::string daemon =
      absl::StrCat("daemon at ", address_, " ", how, ".");
  error_ =
      joined_.size() == 0
          ? absl::UnavailableError("The " + daemon)
          : collectives::Fault(
                absl::StatusCode::kUnavailable,
                absl::StrCat("Peer lost: ",
                             collectives::FormatRanks(joined_.local_ranks()),
                             " (", joined_.task(),
                             ") cannot go on, as this replica's ", daemon),
                joined_.local_ranks());
  for (const auto& [id, call] : std::exchange(calls_, {})) {
    // A daemon that wakes would go on with the call for a moment: writing to
    // the caller's memory, and sending peers whatever the caller has put there
    // since.
    for (const auto* place : {&call->input_place, &call->output_place}) {
      if (frozen_ && *place &&
          !(*place)->mapping->Detach((*place)->offset, (*place)->size)) {
        cluster::WriteToStderr(
            "muster: no memory to take a buffer back from the daemon.\n");
        std::abort();
      }
    }
    Finish(*call, call->subgroup ? ErrorOf(call->subgroup.get()) : error_);
  }
  channel_.reset();
  changed_.notify_all();
  background_wake_.notify_one();
}

}  // namespace muster::client
