// What local replicas did lately, for errors, dumps, metrics, `muster status`
// and `muster trace`. Thread-compatible.

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/agreement/descriptor.h"
#include "collectives/agreement/first_cause.h"
#include "collectives/base/ids.h"
#include "collectives/group/call_summary.h"

namespace muster::collectives {

// The first few of a call's inputs.
struct InputsSummary {
  InputsSummary() = default;
  explicit InputsSummary(const Specs& inputs)
      : first(inputs.begin(),
              inputs.begin() + std::min<size_t>(inputs.size(), 4)),
        count(static_cast<int>(inputs.size())) {}

  Specs first;
  int count = 0;
};

// The calls that ended last in one job on a worker, in whichever epoch.
class FlightRecorder {
 public:
  static constexpr size_t kCapacity = 4096;

  struct Entry {
    std::string group;
    int64_t epoch = 0;
    int rank = 0;
    CallSummary summary;
    absl::Time started;
    absl::Time ended;
    absl::StatusCode code = absl::StatusCode::kOk;
    EngineKind engine = EngineKind::kNone;
    int64_t bytes = 0;  // Of the replica's input.
    uint64_t group_key = 0;
    Instance instance;
    // When its roll call ended, if an engine took it.
    absl::Time agreed;
    WorldRank world_rank{};
    InputsSummary inputs;
  };

  using Observer = std::function<void(const Entry&)>;

  // It sees every entry, however soon that is forgotten. It may be null.
  void SetObserver(Observer observer) { observer_ = std::move(observer); }

  // Takes the first cause of an error, and whether a group has broken. It may
  // read the worker's state, in which the calls have yet to fail.
  using FailureObserver = std::function<void(const absl::Status&, bool broke)>;

  // It may be null.
  void SetFailureObserver(FailureObserver observer) {
    failure_observer_ = std::move(observer);
  }
  void NoteFailure(const GroupView& view, const absl::Status& error,
                   bool broke) const {
    if (failure_observer_) failure_observer_(CauseOf(view, error), broke);
  }

  void Record(Entry entry) {
    if (entry.code == absl::StatusCode::kOk) ++successes_;
    if (observer_) observer_(entry);
    if (entries_.size() == kCapacity) entries_.pop_front();
    entries_.push_back(std::move(entry));
  }

  // A roll call has gone on for `wait` on this worker when the rank came to it.
  void RecordWait(WorldRank rank, absl::Duration wait) {
    if (ToInt(rank) >= std::ssize(waits_)) waits_.resize(ToInt(rank) + 1);
    waits_[ToInt(rank)] += wait;
  }
  // The sums of those, by rank.
  const std::vector<absl::Duration>& waits() const { return waits_; }

  // Oldest first.
  const std::deque<Entry>& entries() const { return entries_; }
  // How many calls have succeeded, ever.
  int64_t successes() const { return successes_; }

 private:
  Observer observer_;
  FailureObserver failure_observer_;
  int64_t successes_ = 0;
  std::deque<Entry> entries_;
  std::vector<absl::Duration> waits_;
};

}  // namespace muster::collectives
