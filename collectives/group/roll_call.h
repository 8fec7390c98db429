// Matches local replicas' submissions and peers' rows into calls, and keeps
// those calls until they end.
//
// Each replica submits in order and each link delivers in order, so the n-th
// submission of a key belongs with every worker's n-th row of it. Calls without
// a key are one more such queue. A key with no call waiting is forgotten.
//
// A GroupState owns it, and only its thread may call it.

#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/agreement/group_view.h"
#include "collectives/engine/call.h"
#include "collectives/engine/frame.h"
#include "collectives/group/call_summary.h"

namespace muster::collectives {

// What a local replica has done in the group.
struct Activity {
  int64_t calls = 0;
  CallSummary last;
  absl::Time last_time;
};

class RollCall {
 public:
  explicit RollCall(const GroupView& view);

  // Adds the replica to its next call of the key. The descriptor is valid, or
  // one from Refusing.
  Call& Enter(int rank, Submission submission, absl::Time now);
  // Starts a Send or a Recv of its own, which others must match and drop.
  Call& EnterAlone(int rank, Submission submission, absl::Time now);

  // This worker's row, for a call in which the last local replica has just
  // come.
  Row MakeRow(Call& call);

  // Adds a peer's row. The error says what no sound peer would have sent.
  absl::StatusOr<Call*> AddRow(int worker, Row row);

  // Takes a local replica out of the call, and returns its buffers if it was
  // in.
  std::shared_ptr<CallBuffers> Release(Call& call, int local);
  // Forgets a call whose table is complete and whose replicas are released.
  void Drop(const Call& call) { calls_.erase(call.position); }
  void Clear();

  // Oldest first.
  std::list<Call>& calls() { return calls_; }
  const std::list<Call>& calls() const { return calls_; }

  // Whether the local replica has yet to make the call that a peer waits in.
  bool IsAbsent(int local, const Instance& instance) const;

  // Whether it has made the key's oldest call that still lacks a row.
  bool IsInOldest(int local, int64_t key) const {
    const auto queue = keyed_.find(key);
    return queue != keyed_.end() &&
           queue->second.entered[local] > queue->second.completed;
  }

  // How many calls without a key it has made.
  int64_t entered(int local) const {
    return ordered_.entered.empty() ? 0 : ordered_.entered[local];
  }

  const Activity& activity(int local) const { return activity_[local]; }

  // What a local replica has in flight.
  struct Load {
    int calls = 0;
    int64_t bytes = 0;
  };
  const Load& load(int local) const { return loads_[local]; }
  // The calls in flight of all of them.
  int in_flight() const { return in_flight_; }
  // Its calls that still wait for a row, answered or not.
  int unmatched(int local) const { return unmatched_[local]; }

 private:
  struct Queue {
    std::deque<Call*> calls;  // Those whose tables are incomplete.
    int64_t completed = 0;
    // How many calls each local replica, and each worker, has come to.
    std::vector<int64_t> entered;
    std::vector<int64_t> heard;
  };

  Queue& QueueOf(std::optional<int64_t> key);
  Call& CallAt(Queue& queue, std::optional<int64_t> key, int64_t index);
  Call& NewCall();
  void AddLocal(Call& call, int rank, Submission submission, absl::Time now);
  void CountRow(Call& call);
  int64_t RowFootprint(const Call& call, int worker) const;

  const GroupView& view_;
  std::list<Call> calls_;
  int64_t serials_ = 0;
  Queue ordered_;
  absl::flat_hash_map<int64_t, Queue> keyed_;
  std::vector<Activity> activity_;
  std::vector<Load> loads_;
  int in_flight_ = 0;
  std::vector<int> unmatched_;
  // By worker: what its rows occupy in incomplete tables.
  std::vector<int64_t> row_bytes_;
};

}  // namespace muster::collectives
