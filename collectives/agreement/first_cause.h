// Keeps the blame with the first cause of a failure. A replica that is told of
// a death mostly exits, which fails further calls, also in groups that never
// held the dead one. Their errors must still blame the dead one.
//
// A cause is the error that began such a chain, with its ranks counted in the
// world so that it can pass from group to group.

#pragma once

#include <cstdint>
#include <map>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/agreement/group_view.h"

namespace muster::collectives {

// How a replica leaves in good order, and how it leaves for the next epoch.
inline constexpr absl::string_view kLeft = "left";
inline constexpr absl::string_view kCalledReform = "called reform";

// The cause of an error of the group: the one that it carries, or else itself.
absl::Status CauseOf(const GroupView& view, const absl::Status& error);

// `error`, which a replica brought about after it was told of `cause`. It
// quotes the cause, carries it, and blames the members that the cause blames.
absl::Status Following(const GroupView& view, const absl::Status& error,
                       const absl::Status& cause);

// These two let a carried cause cross the wire. OK stands for none.
absl::Status CarriedBy(const absl::Status& error);
absl::Status Carrying(absl::Status error, const absl::Status& cause);

// The errors that a worker's replicas have been told, in any group, and may be
// reacting to. GroupTable owns it, and only its thread may call it.
class LastErrors {
 public:
  // In rising order of weight.
  enum class Kind : uint8_t {
    kGivenUp,  // A timeout or an abort.
    kLeaving,  // A replica has left in good order.
    kLoss,     // Any other UNAVAILABLE.
  };

  // Keeps the first of the weightiest kind. A cause that blames nobody, or the
  // replica itself, does not explain what the replica does next.
  void Note(WorldRank rank, const absl::Status& cause, Kind kind,
            bool asynchronous, absl::Time now);
  // A replica that goes on to complete another call has dealt with the error.
  // After that of an asynchronous call, which it has yet to look at, it takes
  // more calls than a step is likely to have.
  void NoteSuccess(WorldRank rank, absl::Time call_began) {
    if (!entries_.empty()) Forget(rank, call_began);
  }

  // The cause that the replica was told, or OK.
  absl::Status Of(WorldRank rank) const;
  // The cause for which it leaves. A death is no reaction to a mere timeout.
  absl::Status ReasonToLeave(WorldRank rank, absl::string_view how) const;
  // Whether it leaves with its work done.
  bool LeavesInOrder(WorldRank rank, absl::string_view how) const;

 private:
  struct Entry {
    absl::Status cause;
    Kind kind = Kind::kGivenUp;
    absl::Time last_told;
    int successes_to_forget = 0;
  };

  void Forget(WorldRank rank, absl::Time call_began);

  std::map<WorldRank, Entry> entries_;
};

}  // namespace muster::collectives
