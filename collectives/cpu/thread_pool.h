// Threads that share a loop with the thread that owns them, which alone may
// call this. They start when they are first wanted.

#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "collectives/base/mutex.h"

namespace muster::collectives {

class ThreadPool {
 public:
  ThreadPool() = default;
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  // Calls `body` for each index below `count`, on this thread and on at most
  // `threads` - 1 others. Each takes the next index when it is free, so nothing
  // waits for a thread that is slow to wake or cannot be started.
  void ForEach(int64_t count, int threads,
               absl::FunctionRef<void(int64_t)> body);

 private:
  struct Loop;

  void Grow(int members);
  void Serve();

  std::vector<std::thread> members_;

  Mutex mutex_;
  CondVar wanted_;
  Loop* loop_ ABSL_GUARDED_BY(mutex_) = nullptr;
  // How many more may join it. Written under the lock.
  std::atomic<int> vacancies_ = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace muster::collectives
