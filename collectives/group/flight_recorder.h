// What local replicas did lately, for errors, metrics, `muster status` and
// `muster trace`. Thread-compatible.

#pragma once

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
#include "collectives/base/ids.h"

namespace muster::collectives {

// As much of a call as its title needs.
class CallSummary {
 public:
  CallSummary() = default;
  CallSummary(const Descriptor& descriptor, const Instance& instance)
      : collective_(descriptor.collective),
        axis_(descriptor.axis),
        root_(descriptor.root),
        tag_(descriptor.tag),
        name_(descriptor.name),
        instance_(instance) {}

  Collective collective() const { return collective_; }
  std::string ToString() const {
    return Title({.collective = collective_,
                  .axis = axis_,
                  .name = name_,
                  .root = root_,
                  .tag = tag_},
                 instance_);
  }

 private:
  Collective collective_ = Collective::kUnspecified;
  int axis_ = 0;
  int root_ = 0;
  int64_t tag_ = 0;
  std::string name_;
  Instance instance_;
};

// The calls that ended last on a worker, in whichever epoch.
class FlightRecorder {
 public:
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
  };

  using Observer = std::function<void(const Entry&)>;

  // It sees every entry, however soon that is forgotten. It may be null.
  void SetObserver(Observer observer) { observer_ = std::move(observer); }

  void Record(Entry entry) {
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

 private:
  static constexpr size_t kCapacity = 4096;

  Observer observer_;
  std::deque<Entry> entries_;
  std::vector<absl::Duration> waits_;
};

}  // namespace muster::collectives
