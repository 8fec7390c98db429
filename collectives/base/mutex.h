// std::mutex and its companions, with Clang's thread-safety annotations, which
// `./dev lint` checks.
//
// Abseil's own are not used: distributions build them with deadlock detection,
// which is slow, takes a global lock that a fork may leave held, and is not a
// library's to switch off.

#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/time/time.h"

namespace muster {

class ABSL_LOCKABLE Mutex {
 public:
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    mutex_.lock();
    NoteHolder();
  }
  void Unlock() ABSL_UNLOCK_FUNCTION() {
    holder_.store({}, std::memory_order_relaxed);
    mutex_.unlock();
  }
  // For a callback, or a method of another class, where the analysis cannot see
  // that the caller holds the lock. It aborts if this thread does not.
  void AssertHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {
    if (holder_.load(std::memory_order_relaxed) != std::this_thread::get_id())
      std::abort();
  }

 private:
  friend class CondVar;

  void NoteHolder() {
    holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  }

  std::mutex mutex_;
  std::atomic<std::thread::id> holder_;
};

// Holds the lock for a scope.
class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex)
      : mutex_(mutex) {
    mutex.Lock();
  }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() { mutex_.Unlock(); }

 private:
  Mutex& mutex_;
};

// Gives up a held lock for a scope.
class ABSL_SCOPED_LOCKABLE MutexUnlock {
 public:
  explicit MutexUnlock(Mutex& mutex)
#ifdef __clang__  // With ABSL_UNLOCK_FUNCTION, the destructor would not relock.
      __attribute__((release_capability(mutex)))
#endif
      : mutex_(mutex) {
    mutex.Unlock();
  }
  MutexUnlock(const MutexUnlock&) = delete;
  MutexUnlock& operator=(const MutexUnlock&) = delete;
  ~MutexUnlock() ABSL_UNLOCK_FUNCTION() { mutex_.Lock(); }

 private:
  Mutex& mutex_;
};

class CondVar {
 public:
  // It may return for no reason, and returns false if the time has run out.
  bool Wait(Mutex& mutex, absl::Duration most = absl::InfiniteDuration())
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    const absl::Duration time = std::min(most, absl::Hours(1));
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    const std::cv_status status =
        waiters_.wait_for(lock, absl::ToChronoNanoseconds(time));
    lock.release();
    mutex.NoteHolder();
    return status == std::cv_status::no_timeout || time < most;
  }
  void NotifyOne() { waiters_.notify_one(); }
  void NotifyAll() { waiters_.notify_all(); }

 private:
  std::condition_variable waiters_;
};

}  // namespace muster
