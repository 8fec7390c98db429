// The daemon's one thread of control. Whatever happens (a gRPC operation ends,
// a descriptor becomes readable, a tick falls due, another thread posts) runs
// as a callback on the thread that calls Poll, so nothing else in the daemon
// locks.
//
// That thread also polls gRPC's sockets, and a frame is handled where it was
// read. Only Post may be called from elsewhere.

#pragma once

#include <functional>
#include <memory>

#include "absl/time/time.h"

namespace grpc {
class CompletionQueue;
}  // namespace grpc

namespace muster::server {

class EventLoop {
 public:
  // The tag of every operation on the queue.
  class Operation {
   public:
    virtual void Complete(bool ok) = 0;

   protected:
    ~Operation() = default;
  };

  // `queue` must outlive it.
  explicit EventLoop(grpc::CompletionQueue& queue);
  ~EventLoop();

  grpc::CompletionQueue& queue() const { return queue_; }

  // `tick` runs every `period`, and after a stall before any other callback.
  void SetTick(absl::Duration period, std::function<void()> tick);

  // Edge-triggered: `on_readable` must read until there is no more. A
  // descriptor must be unwatched before it is closed.
  void Watch(int fd, std::function<void()> on_readable);
  void Unwatch(int fd);

  void Post(std::function<void()> work);

  // Handles one event, if there is one within `wait` and before the next tick.
  bool Poll(absl::Duration wait);

  // A monotonic time, as of the last Poll.
  absl::Time now() const { return now_; }

  // Shuts the queue down and empties it. No operation may start any more.
  void Drain();

 private:
  class Inbox;
  class Watcher;

  grpc::CompletionQueue& queue_;
  std::unique_ptr<Inbox> inbox_;
  std::unique_ptr<Watcher> watcher_;
  absl::Time now_;
  absl::Time next_tick_ = absl::InfiniteFuture();
  absl::Duration period_;
  std::function<void()> tick_;
};

}  // namespace muster::server
