#include "server/loop/event_loop.h"

#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <thread>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/base/mutex.h"
#include "proto/shm/unique_fd.h"

namespace muster::server {
namespace {

gpr_timespec After(absl::Duration wait) {
  if (wait <= absl::ZeroDuration()) return gpr_time_0(GPR_CLOCK_MONOTONIC);
  return gpr_time_add(
      gpr_now(GPR_CLOCK_MONOTONIC),
      gpr_time_from_micros(absl::ToInt64Microseconds(wait), GPR_TIMESPAN));
}

}  // namespace

// Work from other threads. An alarm that is already due wakes the queue.
class EventLoop::Inbox final : public Operation {
 public:
  explicit Inbox(grpc::CompletionQueue& queue) : queue_(queue) {}

  void Post(std::function<void()> work) {
    const MutexLock lock(mutex_);
    if (closed_) return;
    if (work_.empty()) {
      alarm_.Set(&queue_, After(absl::ZeroDuration()),
                 static_cast<Operation*>(this));
    }
    work_.push_back(std::move(work));
  }

  void Close() {
    const MutexLock lock(mutex_);
    closed_ = true;
  }

  void Complete(bool /*ok*/) override {
    std::vector<std::function<void()>> batch;
    {
      const MutexLock lock(mutex_);
      if (!closed_) batch.swap(work_);
    }
    for (const std::function<void()>& work : batch) work();
  }

 private:
  grpc::CompletionQueue& queue_;
  Mutex mutex_;
  grpc::Alarm alarm_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::function<void()>> work_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

// gRPC's queue cannot wait for other descriptors, so a thread does. It reads
// nothing, and only tells the loop which are ready.
class EventLoop::Watcher {
 public:
  explicit Watcher(Inbox& inbox) : inbox_(inbox) {
    Register(stop_.get());
    thread_ = std::thread([this] { Run(); });
  }

  ~Watcher() {
    eventfd_write(stop_.get(), 1);
    thread_.join();
  }

  void Watch(int fd, std::function<void()> on_readable) {
    callbacks_[fd] = std::move(on_readable);
    Register(fd);
  }

  void Unwatch(int fd) {
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
    callbacks_.erase(fd);
  }

 private:
  void Register(int fd) {
    epoll_event event = {.events = EPOLLIN | EPOLLET, .data = {.fd = fd}};
    epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event);
  }

  void Run() {
    std::array<epoll_event, 64> events = {};
    for (;;) {
      const int count =
          epoll_wait(epoll_.get(), events.data(), events.size(), -1);
      for (int i = 0; i < count; ++i) {
        const int fd = events[i].data.fd;
        if (fd == stop_.get()) return;
        inbox_.Post([this, fd] { Dispatch(fd); });
      }
    }
  }

  // By now the number may belong to another descriptor, which finds nothing.
  void Dispatch(int fd) {
    const auto found = callbacks_.find(fd);
    if (found == callbacks_.end()) return;
    const std::function<void()> callback = found->second;  // It may unwatch.
    callback();
  }

  Inbox& inbox_;
  const proto::UniqueFd epoll_{epoll_create1(EPOLL_CLOEXEC)};
  const proto::UniqueFd stop_{eventfd(0, EFD_CLOEXEC)};
  absl::flat_hash_map<int, std::function<void()>> callbacks_;  // The loop's.
  std::thread thread_;
};

EventLoop::EventLoop(grpc::CompletionQueue& queue)
    : queue_(queue),
      inbox_(std::make_unique<Inbox>(queue)),
      watcher_(std::make_unique<Watcher>(*inbox_)),
      now_(cluster::MonotonicNow()) {}

EventLoop::~EventLoop() = default;

void EventLoop::SetTick(absl::Duration period, std::function<void()> tick) {
  period_ = period;
  tick_ = std::move(tick);
  next_tick_ = tick_ ? now_ : absl::InfiniteFuture();
}

void EventLoop::Watch(int fd, std::function<void()> on_readable) {
  watcher_->Watch(fd, std::move(on_readable));
}

void EventLoop::Unwatch(int fd) { watcher_->Unwatch(fd); }

void EventLoop::Post(std::function<void()> work) {
  inbox_->Post(std::move(work));
}

bool EventLoop::Poll(absl::Duration wait) {
  void* tag = nullptr;
  bool ok = false;
  const bool happened =
      queue_.AsyncNext(&tag, &ok, After(std::min(wait, next_tick_ - now_))) ==
      grpc::CompletionQueue::GOT_EVENT;
  now_ = cluster::MonotonicNow();
  if (now_ >= next_tick_) {
    next_tick_ = now_ + period_;
    tick_();
  }
  if (happened) static_cast<Operation*>(tag)->Complete(ok);
  return happened;
}

void EventLoop::Drain() {
  inbox_->Close();
  queue_.Shutdown();
  void* tag = nullptr;
  bool ok = false;
  while (queue_.Next(&tag, &ok)) static_cast<Operation*>(tag)->Complete(ok);
}

}  // namespace muster::server
