// A call as a worker holds it, from the roll call to its end. The group's
// RollCall owns it, and lends it to an engine while its tensors move.

#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/agreement/descriptor.h"
#include "collectives/agreement/group_view.h"
#include "collectives/base/bytes.h"
#include "collectives/base/limits.h"
#include "collectives/engine/call_buffers.h"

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

  // The rank that has made a Send or a Recv that is not matched yet.
  int Caller(const GroupView& view) const;
  // Any descriptor that has arrived, a local one for choice.
  const Descriptor& AnyDescriptor(const GroupView& view) const;
  // How long the first local replica that is still in the call has waited.
  absl::Duration Waited(absl::Time now) const;
  bool HasRow(const GroupView::Worker& worker) const {
    return table[worker.ranks.front()] != nullptr;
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
  absl::Time agreed;  // When its roll call ended.
  // Of a Send or a Recv, which lacks one row until it is matched: the other
  // rank, or kAll for any.
  std::optional<int> partner;
  // Differs for each call of the epoch on this worker.
  int64_t serial = 0;
  std::list<Call>::iterator position;
};

}  // namespace muster::collectives
