// Lets a thread's long waits in the SDK be cut short, as by Ctrl-C in Python,
// whose signal handlers run only when they are asked to.
//
// While one exists, its thread's waits ask it now and then, holding no lock. An
// interrupted call is cancelled, and any other wait returns Interrupted().

#pragma once

#include <functional>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/base/mutex.h"

namespace muster::client {

class Interruption {
 public:
  static constexpr absl::Duration kPeriod = absl::Milliseconds(50);

  explicit Interruption(std::function<bool()> ask)
      : ask_(std::move(ask)), outer_(std::exchange(innermost_, this)) {}
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption() { innermost_ = outer_; }

  // Whether this thread has one.
  static bool IsPossible() { return innermost_ != nullptr; }

  // Once true, it stays so.
  static bool HasCome() {
    if (innermost_ == nullptr) return false;
    Interruption& own = *innermost_;
    if (!own.come_) own.come_ = own.ask_();
    return own.come_;
  }
  // The same, with the lock released meanwhile.
  static bool HasCome(Mutex& held) ABSL_EXCLUSIVE_LOCKS_REQUIRED(held) {
    const MutexUnlock unlock(held);
    return HasCome();
  }

 private:
  static inline thread_local Interruption* innermost_ = nullptr;

  const std::function<bool()> ask_;
  Interruption* const outer_;
  bool come_ = false;
};

inline absl::Status Interrupted() {
  return absl::CancelledError("The wait was interrupted.");
}

}  // namespace muster::client
