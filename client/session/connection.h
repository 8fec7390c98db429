// A replica's channel to its daemon, and who reads it. It also finds out when
// the daemon is lost.
//
// Someone has to read the daemon's replies and move the segments that they ask
// for. Whichever thread waits for something takes that job if it is free, so a
// blocking call never changes threads. The connection's own thread takes it
// while calls run that nobody waits for, and now and then to answer pulses.
//
// A Session owns it. Its lock guards all parts of that session.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/channel/channel.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/base/mutex.h"

namespace muster::client {

class Connection {
 public:
  struct Work {
    bool can_go_on = false;
    std::optional<PeerStep> awaited;
  };

  // All is called under the lock.
  class Handler {
   public:
    // Any that the connection does not take itself.
    virtual void OnReply(const v1::Reply& reply) = 0;
    // The session's error. `event` completes "The ...".
    virtual absl::Status ExplainLoss(absl::string_view event) const = 0;
    // No more replies will come.
    virtual void OnLost() = 0;
    // Whether replies must be read even if nobody waits for them.
    virtual bool HasCalls() const = 0;
    // For the reading thread: does a little of the work that replies have left,
    // and says what more of it waits for.
    virtual Work DoSomeWork() = 0;
    // Runs several times a second.
    virtual void ReleaseUnusedMemory() = 0;

   protected:
    ~Handler() = default;
  };

  enum class WaitEnd : uint8_t { kCondition, kInterruption, kOther };

  // `address` is for messages.
  Connection(std::unique_ptr<Channel> channel, std::string address,
             Handler& handler);

  // These two start its thread, and wait for that to end after Close.
  void Start();
  void Join() { thread_.join(); }

  // For a call, a buffer or an event.
  uint64_t NewId() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) { return ++last_id_; }
  void Send(v1::Request& request, absl::Span<const std::byte> data = {})
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    if (channel_ != nullptr) channel_->Send(request, data);
  }
  // As Channel::Share, for a local channel that has not ended.
  bool Share(uint64_t buffer, int memfd) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return channel_->Share(buffer, memfd);
  }
  // As Channel::TakeArea, while a reply is handled.
  proto::UniqueFd TakeArea(uint64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return channel_->TakeArea(id);
  }
  // Has the connection's thread read replies, unless another one does.
  void ReadInBackground() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    if (!reading_) background_wake_.NotifyOne();
  }
  // Leaves the group, and waits until the device is free.
  void Close() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // The waits release the lock meanwhile. The first three last no longer than
  // the connection does, and the first returns whether the condition holds.
  bool Await(absl::FunctionRef<bool()> condition,
             absl::Duration most = absl::InfiniteDuration())
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  WaitEnd AwaitOrInterruption(absl::FunctionRef<bool()> condition,
                              absl::Duration most)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  // For the Shared that answers a request. Returns its handle.
  absl::StatusOr<std::string> AwaitShared(uint64_t id)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  // For one that has come by now, or never will.
  void ForgetShared(uint64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    shared_.erase(id);
  }
  // For a condition that another thread makes true, and then calls Notify for.
  void AwaitWithoutReading(absl::FunctionRef<bool()> condition)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    while (!condition()) changed_.Wait(mutex);
  }
  void Notify() { changed_.NotifyAll(); }

  // OK until it has ended.
  const absl::Status& error() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return error_;
  }
  bool closing() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return closing_by_.has_value();
  }
  // Whether the daemon was given up while it may yet run.
  bool daemon_may_wake() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return daemon_may_wake_;
  }
  // Whether any reply has come, and so a daemon took the channel.
  bool heard() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return heard_.has_value();
  }
  // The cluster's heartbeat timeout.
  absl::Duration silence_limit() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return silence_limit_;
  }
  uint64_t last_id() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return last_id_;
  }
  // The staging area from an offset on. Empty unless the daemon is on this
  // host.
  absl::Span<std::byte> StagingFrom(int64_t offset) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  bool is_local() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return !StagingFrom(0).empty();
  }

  mutable Mutex mutex;

 private:
  void Read(absl::FunctionRef<bool()> condition, absl::Time limit)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  void ReadSome() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  void Handle(const v1::Reply& reply) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  void LoseDaemon(absl::string_view how) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  void RunBackground();

  const std::string address_;
  Handler& handler_;
  std::thread thread_;
  CondVar changed_;
  CondVar background_wake_;

  // Null once it has ended. Only the reading thread may end it.
  std::unique_ptr<Channel> channel_ ABSL_GUARDED_BY(mutex);
  absl::Status error_ ABSL_GUARDED_BY(mutex);
  bool daemon_may_wake_ ABSL_GUARDED_BY(mutex) = false;
  bool reading_ ABSL_GUARDED_BY(mutex) = false;
  std::optional<absl::Time> closing_by_ ABSL_GUARDED_BY(mutex);
  uint64_t last_id_ ABSL_GUARDED_BY(mutex) = 0;
  absl::flat_hash_map<uint64_t, absl::StatusOr<std::string>> shared_
      ABSL_GUARDED_BY(mutex);
  v1::Reply reply_ ABSL_GUARDED_BY(mutex);
  // The last two are on that clock.
  cluster::StallClock clock_ ABSL_GUARDED_BY(mutex);
  std::optional<absl::Duration> heard_ ABSL_GUARDED_BY(mutex);
  absl::Duration silence_limit_ ABSL_GUARDED_BY(mutex) = absl::Seconds(5);
};

absl::Status Decode(const v1::Error& error);
// The error of a call on a group that has been closed.
absl::Status Closed();

}  // namespace muster::client
