// The simulator's clock, its queue of events and its trace. A run owns one, and
// all of a run happens on one thread.

#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <ostream>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "tests/sim/random.h"

namespace muster::sim {

using Action = std::function<void()>;

// A daemon or a replica, as the operating system sees it.
struct Process {
  bool frozen() const { return alive && freezes > 0; }

  bool alive = true;
  int freezes = 0;  // They may overlap.
  absl::Time thawed = absl::InfinitePast();
  std::vector<Action> overdue;
};

class Timeline {
 public:
  // `trace` may be null.
  Timeline(uint64_t seed, absl::Duration latency, std::ostream* trace)
      : random_(seed), latency_(latency), trace_(trace) {}

  absl::Time now() const { return absl::FromUnixMicros(now_); }
  Random& random() { return random_; }

  // How long something takes: up to the latency, and now and then far more.
  absl::Duration Delay() {
    return random_.UpTo(random_.OneIn(64) ? 20 * latency_ : latency_);
  }

  // The action waits while `process` is frozen, and is dropped once it is dead.
  // One without a process always runs.
  void After(absl::Duration delay, Process* process, Action action) {
    events_.push_back({now_ + absl::ToInt64Microseconds(delay), ++serials_,
                       process, std::move(action)});
    std::push_heap(events_.begin(), events_.end(), IsLater);
  }
  void Soon(Process* process, Action action) {
    After(Delay(), process, std::move(action));
  }

  // Ends one freeze.
  void Thaw(Process& process) {
    if (--process.freezes > 0) return;
    process.thawed = now();
    for (Action& action : std::exchange(process.overdue, {})) {
      Soon(&process, std::move(action));
    }
  }

  // Runs the next event, and returns whether there was one.
  bool Step() {
    if (events_.empty()) return false;
    std::pop_heap(events_.begin(), events_.end(), IsLater);
    Event event = std::move(events_.back());
    events_.pop_back();
    now_ = event.time;
    if (event.process != nullptr && event.process->frozen()) {
      event.process->overdue.push_back(std::move(event.action));
    } else if (event.process == nullptr || event.process->alive) {
      event.action();
    }
    return true;
  }

  bool tracing() const { return trace_ != nullptr; }
  template <typename... Parts>
  void Trace(const Parts&... parts) const {
    if (!tracing()) return;
    *trace_ << absl::StrCat(absl::Dec(now_ / 1000000, absl::kSpacePad3), ".",
                            absl::Dec(now_ % 1000000, absl::kZeroPad6), " ",
                            parts..., "\n");
  }

 private:
  struct Event {
    int64_t time = 0;
    int64_t serial = 0;
    Process* process = nullptr;
    Action action;
  };

  static bool IsLater(const Event& a, const Event& b) {
    return std::tie(a.time, a.serial) > std::tie(b.time, b.serial);
  }

  Random random_;
  const absl::Duration latency_;
  std::ostream* const trace_;
  int64_t now_ = 0;  // In microseconds.
  int64_t serials_ = 0;
  std::vector<Event> events_;  // A heap.
};

}  // namespace muster::sim
