// Matches local replicas' submissions and peers' rows into calls, and keeps
// those calls until they end.
//
// Each replica submits in order and each link delivers in order, so the n-th
// submission of a key belongs with every worker's n-th row of it. Calls without
// a key are one more such queue. A key with no call waiting is forgotten.
//
// A GroupState owns it, and only its thread may call it.

#ifndef MUSTER_COLLECTIVES_ROLL_CALL_H_
#define MUSTER_COLLECTIVES_ROLL_CALL_H_

#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/bytes.h"
#include "collectives/call_buffers.h"
#include "collectives/descriptor.h"
#include "collectives/frame.h"
#include "collectives/group_view.h"
#include "collectives/limits.h"

namespace muster::collectives {

// One replica's call, as its session hands it in.
struct Submission {
  // The daemon's memory that it takes up until it ends.
  int64_t footprint() const {
    return FootprintOf(descriptor) + (input ? input->size() : 0);
  }
  // Ends it on a group that is broken. A commit is then false, without a vote.
  void TurnAway(const absl::Status& error) const;

  Descriptor descriptor;
  std::optional<int64_t> key;
  absl::Duration timeout = kDefaultTimeout;
  // The whole input, if it came with the call.
  std::optional<Bytes> input;
  std::shared_ptr<CallBuffers> buffers;
  // The key of a subgroup, or 0 for the group that the replica connected to.
  uint64_t group = 0;
  // Whether the replica may make other calls before it looks at the result.
  bool asynchronous = false;
};

// One instance, as far as this worker knows it.
struct Call {
  struct LocalParticipant {
    // Null before the replica arrives, and once it has been answered.
    std::shared_ptr<CallBuffers> buffers;
    absl::Time arrived;
    absl::Duration timeout;
    int64_t footprint = 0;
    bool asynchronous = false;
  };

  // Any descriptor that has arrived, a local one for choice.
  const Descriptor& AnyDescriptor(const GroupView& view) const;
  // How long the first local replica that is still in the call has waited.
  absl::Duration Waited(absl::Time now) const;
  bool HasRow(const GroupView::Worker& worker) const {
    return table[worker.first_rank] != nullptr;
  }

  // Whether the rank takes part in the call, or may come to.
  bool Concerns(int rank) const {
    return !partner || table[rank] != nullptr || *partner == rank ||
           (*partner == kAll && missing_rows > 0);
  }

  Instance instance;
  // By rank. Null, or nothing, for what has not arrived.
  Table table;
  absl::InlinedVector<std::optional<Bytes>, 2> inputs;
  // By local replica.
  absl::InlinedVector<LocalParticipant, 1> participants;
  int missing_locals = 0;
  int missing_rows = 0;  // This worker's own included.
  // Whether every row so far has brought its inputs.
  bool is_inline = true;
  EngineKind engine = EngineKind::kNone;
  absl::Time agreed;  // When it got that.
  // Of a Send or a Recv, which lacks one row until it is matched: the other
  // rank, or kAll for any.
  std::optional<int> partner;
  // Differs for each call of the epoch on this worker.
  int64_t serial = 0;
  std::list<Call>::iterator position;
};

class RollCall {
 public:
  explicit RollCall(const GroupView& view);

  // Seats the replica in its next call of the key. The descriptor is valid, or
  // one from Refusing.
  Call& Enter(int rank, Submission submission, absl::Time now);
  // Seats it in a Send or a Recv of its own, which others must match and drop.
  Call& EnterAlone(int rank, Submission submission, absl::Time now);

  // This worker's row, for a call in which the last seat was just taken.
  Row MakeRow(Call& call);

  // Adds a peer's row. The error says what no sound peer would have sent.
  absl::StatusOr<Call*> AddRow(int worker, Row row);

  // Frees a seat, and returns its port.
  std::shared_ptr<CallBuffers> Release(Call& call, int local);
  // Forgets a call whose table is complete and whose seats are free.
  void Drop(const Call& call) { calls_.erase(call.position); }
  void Clear();

  // Oldest first.
  std::list<Call>& calls() { return calls_; }
  const std::list<Call>& calls() const { return calls_; }

  // Whether the local replica has yet to make the call that a peer waits in.
  bool IsAbsent(int local, const Instance& instance) const;

  // How many calls without a key it has made.
  int64_t entered(int local) const {
    return ordered_.entered.empty() ? 0 : ordered_.entered[local];
  }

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
    // How many calls each local replica, and each worker, has spoken in.
    std::vector<int64_t> entered;
    std::vector<int64_t> heard;
  };

  Queue& QueueOf(std::optional<int64_t> key);
  Call& CallAt(Queue& queue, std::optional<int64_t> key, int64_t index);
  Call& NewCall();
  void LocalParticipant(Call& call, int rank, Submission submission,
                        absl::Time now);
  void CountRow(Call& call);
  int64_t RowFootprint(const Call& call, int worker) const;

  const GroupView& view_;
  std::list<Call> calls_;
  int64_t serials_ = 0;
  Queue ordered_;
  absl::flat_hash_map<int64_t, Queue> keyed_;
  std::vector<Load> loads_;
  int in_flight_ = 0;
  std::vector<int> unmatched_;
  // By worker: what its rows occupy in incomplete tables.
  std::vector<int64_t> row_bytes_;
};

}  // namespace muster::collectives

#endif  // MUSTER_COLLECTIVES_ROLL_CALL_H_
