// Decides which attempt to make a subgroup a replica's request belongs to.
//
// A subgroup's kind is its parent, its ranks and its name. Each member counts
// its own attempts at a kind, and the n-th of all members meet under one key.
// An attempt may fail before some member has made it. That member must hear of
// the failure if its request is meant for that attempt, and must skip it if all
// are trying again, or else it would stay one attempt behind for ever. So:
//
// - A refusal is for the requests that come within kRefusalRound of it, and the
//   refused replica is not answered until that time is over.
// - A later request waits for up to kRetryWait for another member to try again,
//   and joins that attempt. Only if none does is it told of the failure.
//
// GroupTable owns it, and only its thread may call it.

#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace muster::collectives {

inline constexpr absl::Duration kRefusalRound = absl::Milliseconds(500);
// That, and time for the refusal to reach the other workers.
inline constexpr absl::Duration kRefusalDelay = absl::Milliseconds(700);
inline constexpr absl::Duration kRetryWait = absl::Milliseconds(700);

class Attempts {
 public:
  struct Failure {
    absl::Status error;  // Its ranks are the subgroup's.
    absl::Time heard;
    // Of a refusal: the calls that the refused replica had made in the parent.
    // A member that has made more is past that point of the program.
    std::optional<int64_t> parent_calls;
  };

  struct Request {
    int local = 0;  // The replica's place on this worker.
    uint64_t kind = 0;
    int64_t parent_calls = 0;
    // Whether it is about to be refused, and whether it may still wait.
    bool refused = false;
    bool may_wait = false;
  };

  // The attempt that a request has been counted for.
  struct Turn {
    uint64_t key = 0;
    absl::Status failure;
  };

  // The same on every machine. `ranks` are the world's, in the subgroup's
  // order.
  static uint64_t KindOf(uint64_t parent, const std::vector<int>& ranks,
                         absl::string_view name);

  explicit Attempts(int local_replicas) : counts_(local_replicas) {}

  // False if the kind would be one more than the replica may have.
  bool HasRoom(int local, uint64_t kind) const;
  // Keeps the first failure of each key.
  void NoteFailure(uint64_t key, Failure failure);
  bool HasFailed(uint64_t key) const { return failures_.contains(key); }

  // Returns nothing while the request should wait. `look` tells of a key that
  // has no failure noted: nothing if no member is known to have made the
  // attempt, and otherwise OK or its error.
  std::optional<Turn> Take(
      const Request& request, absl::Time now,
      absl::FunctionRef<std::optional<absl::Status>(uint64_t key)> look);

 private:
  // By local replica and kind.
  std::vector<absl::flat_hash_map<uint64_t, uint64_t>> counts_;
  absl::flat_hash_map<uint64_t, Failure> failures_;
  std::deque<uint64_t> oldest_first_;
};

}  // namespace muster::collectives
