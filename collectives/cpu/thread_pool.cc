#include "collectives/cpu/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <system_error>

#include "collectives/base/cpu_quota.h"

namespace muster::collectives {
namespace {

// Within a call, the next loop comes sooner than this.
constexpr std::chrono::microseconds kLinger(50);

}  // namespace

struct ThreadPool::Loop {
  void Run() {
    for (int64_t index = next++; index < count; index = next++) body(index);
  }

  const int64_t count;
  const absl::FunctionRef<void(int64_t)> body;
  std::atomic<int64_t> next = 0;
  std::atomic<int> members_inside = 0;
};

ThreadPool::~ThreadPool() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  wanted_.NotifyAll();
  for (std::thread& member : members_) member.join();
}

void ThreadPool::ForEach(int64_t count, int threads,
                         absl::FunctionRef<void(int64_t)> body) {
  Loop loop{count, body};
  if (threads <= 1) return loop.Run();
  const int members = std::min(threads, UsableCores()) - 1;
  Grow(members);
  {
    const MutexLock lock(mutex_);
    loop_ = &loop;
    vacancies_ = members;
  }
  for (int woken = 0; woken < members; ++woken) wanted_.NotifyOne();
  loop.Run();
  {
    const MutexLock lock(mutex_);
    vacancies_ = 0;
    loop_ = nullptr;
  }
  while (loop.members_inside > 0) sched_yield();
}

void ThreadPool::Grow(int members) {
  try {
    while (std::ssize(members_) < members)
      members_.emplace_back([this] { Serve(); });
  } catch (const std::system_error&) {
    return;
  }
}

void ThreadPool::Serve() {
  for (;;) {
    const auto limit = std::chrono::steady_clock::now() + kLinger;
    while (vacancies_ == 0 && std::chrono::steady_clock::now() < limit) {
      sched_yield();
    }
    Loop* loop = nullptr;
    {
      const MutexLock lock(mutex_);
      while (vacancies_ == 0 && !stopping_) wanted_.Wait(mutex_);
      if (stopping_) return;
      --vacancies_;
      loop = loop_;
      ++loop->members_inside;
    }
    loop->Run();
    --loop->members_inside;  // The loop may be gone from here on.
  }
}

}  // namespace muster::collectives
