#include "client/session/connection.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/os/interruption.h"
#include "cluster/host/background_thread.h"
#include "cluster/host/stderr_writer.h"
#include "collectives/base/errors.h"
#include "collectives/base/text.h"
#include "proto/shm/local_channel.h"

namespace muster::client {
namespace {

// The longest that the connection goes without a look at its daemon.
constexpr absl::Duration kPeriod = absl::Milliseconds(50);
constexpr absl::Duration kCloseTimeout = absl::Seconds(1);
// After this many, other threads get a turn at the lock.
constexpr int kMostRepliesAtOnce = 16;
// The lock is not fair, so a thread that never waits must pause for them.
constexpr absl::Duration kLongestWork = absl::Milliseconds(2);
constexpr absl::Duration kPause = absl::Microseconds(1);

}  // namespace

absl::Status Decode(const v1::Error& error) {
  return collectives::FaultFromWire(error.code(), error.message(),
                                    error.ranks());
}

absl::Status Closed() {
  return absl::FailedPreconditionError("The group has been closed.");
}

Connection::Connection(std::unique_ptr<Channel> channel, std::string address,
                       Handler& handler)
    : address_(std::move(address)),
      handler_(handler),
      channel_(std::move(channel)),
      clock_(2 * kPeriod) {}

void Connection::Start() {
  thread_ = cluster::StartBackgroundThread([this] { RunBackground(); });
}

void Connection::Close() {
  if (!closing_by_) {
    closing_by_ = cluster::MonotonicNow() + kCloseTimeout;
    v1::Request request;
    request.mutable_leave();
    Send(request);
  }
  // The daemon answers by ending the session.
  Await([] { return false; });
  error_ = Closed();
}

bool Connection::Await(absl::FunctionRef<bool()> condition,
                       absl::Duration most) {
  const absl::Time limit = cluster::MonotonicNow() + most;
  while (!condition() && error_.ok()) {
    if (!reading_) {
      Read(condition, limit);
      if (handler_.HasCalls()) ReadInBackground();
      break;
    }
    const absl::Duration left = limit - cluster::MonotonicNow();
    if (left <= absl::ZeroDuration()) break;
    changed_.Wait(mutex, left);
  }
  return condition();
}

Connection::WaitEnd Connection::AwaitOrInterruption(
    absl::FunctionRef<bool()> condition, absl::Duration most) {
  const absl::Duration period =
      Interruption::IsPossible() ? Interruption::kPeriod : most;
  for (; !Await(condition, std::min(most, period)); most -= period) {
    if (!error_.ok() || most <= period) return WaitEnd::kOther;
    if (Interruption::HasCome(mutex)) return WaitEnd::kInterruption;
  }
  return WaitEnd::kCondition;
}

absl::StatusOr<std::string> Connection::AwaitShared(uint64_t id) {
  const auto has_come = [&] {
    mutex.AssertHeld();
    return shared_.contains(id);
  };
  if (!Await(has_come)) return error_;
  return std::move(shared_.extract(id).mapped());
}

absl::Span<std::byte> Connection::StagingFrom(int64_t offset) const {
  if (channel_ == nullptr || channel_->staging() == nullptr || offset < 0 ||
      offset > proto::kStagingBytes)
    return {};
  return {channel_->staging() + offset,
          static_cast<size_t>(proto::kStagingBytes - offset)};
}

void Connection::Read(absl::FunctionRef<bool()> condition, absl::Time limit) {
  reading_ = true;
  absl::Time pause_due = absl::InfiniteFuture();
  for (;;) {
    ReadSome();
    if (condition() || !error_.ok()) break;
    const Work work = handler_.DoSomeWork();
    const absl::Time now = cluster::MonotonicNow();
    if (now >= limit) break;
    pause_due = std::min(pause_due, now + kLongestWork);
    Channel& channel = *channel_;
    const MutexUnlock unlock(mutex);
    if (work.can_go_on && now < pause_due) continue;
    pause_due = absl::InfiniteFuture();
    if (work.can_go_on) {
      absl::SleepFor(kPause);
    } else {
      channel.Wait(std::min(limit - now, kPeriod), work.awaited);
    }
  }
  reading_ = false;
  Notify();
}

void Connection::ReadSome() {
  const absl::Time now = cluster::MonotonicNow();
  clock_.Advance(now);
  for (int count = 0; count < kMostRepliesAtOnce && error_.ok(); ++count) {
    const absl::StatusOr<bool> received = channel_->Receive(reply_);
    if (!received.ok()) return LoseDaemon(received.status().message());
    if (!*received) break;
    heard_ = clock_.awake();
    Handle(reply_);
    if (!reply_.has_pull() && !reply_.has_output()) Notify();
  }
  if (!error_.ok()) return;
  if (clock_.awake() - heard_.value_or(absl::ZeroDuration()) > silence_limit_) {
    daemon_may_wake_ = true;
    LoseDaemon(absl::StrCat("has been silent for ",
                            collectives::FormatSeconds(silence_limit_),
                            "; it is frozen or cut off"));
  } else if (closing_by_ && now >= *closing_by_) {
    daemon_may_wake_ = true;
    LoseDaemon("did not answer when this replica left");
  }
}

void Connection::Handle(const v1::Reply& reply) {
  switch (reply.kind_case()) {
    case v1::Reply::kWaiting:
      return cluster::WriteToStderr(
          absl::StrCat("muster: ", reply.waiting().text(), "\n"));
    case v1::Reply::kPulse: {
      silence_limit_ = absl::Seconds(reply.pulse().timeout_seconds());
      handler_.ReleaseUnusedMemory();  // Calls may never cease to be in flight.
      v1::Request answer;
      answer.mutable_pulse();
      return Send(answer);
    }
    case v1::Reply::kShared:
      shared_[reply.shared().buffer()] =
          reply.shared().has_error()
              ? absl::StatusOr<std::string>(Decode(reply.shared().error()))
              : reply.shared().memory_handle();
      return;
    case v1::Reply::kDismissed:
      return LoseDaemon(absl::StrCat("has ended the session (",
                                     reply.dismissed().error().message(), ")"));
    default:
      return handler_.OnReply(reply);
  }
}

void Connection::LoseDaemon(absl::string_view how) {
  error_ =
      handler_.ExplainLoss(absl::StrCat("daemon at ", address_, " ", how, "."));
  handler_.OnLost();
  channel_.reset();
  Notify();
  background_wake_.NotifyOne();
}

void Connection::RunBackground() {
  const MutexLock lock(mutex);
  while (error_.ok()) {
    handler_.ReleaseUnusedMemory();
    if (!reading_)
      Read([this] { return !handler_.HasCalls(); }, absl::InfiniteFuture());
    if (error_.ok()) background_wake_.Wait(mutex, kPeriod);
  }
}

}  // namespace muster::client
