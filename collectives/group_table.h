// One worker's groups for one epoch: the world, which all replicas connect to,
// and its subgroups. It routes calls and frames to the right GroupState, and
// tells all of them when a replica or a worker is gone. A state machine, as
// GroupState is.
//
// A subgroup needs no resolver, as its members work out the same key by
// themselves (attempts.h). A replica that leaves a group leaves all subgroups
// of it, made or yet to be made.
//
// Ranks here are the world's.

#ifndef MUSTER_COLLECTIVES_GROUP_TABLE_H_
#define MUSTER_COLLECTIVES_GROUP_TABLE_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/attempts.h"
#include "collectives/first_cause.h"
#include "collectives/flight_recorder.h"
#include "collectives/frame.h"
#include "collectives/group_state.h"
#include "collectives/group_view.h"

namespace muster::collectives {

// A replica's place in a subgroup.
struct Opening {
  uint64_t key = 0;
  int rank = 0;
  std::vector<int> ranks;  // Every member's in the world.
  int64_t inline_bytes = 0;
};

// The subgroup that a replica asks for.
struct SubgroupSpec {
  uint64_t parent = 0;
  std::vector<int> ranks;
  std::string name;
  // The replica's own reason why it cannot be made.
  absl::Status refusal;
};

// The call in which a subgroup's members meet. Each submits it after Open.
Submission CreationOf(const Opening& opening);

class GroupTable {
 public:
  // An error's ranks are the parent's.
  struct Answer {
    absl::StatusOr<Opening> opening;
    absl::Duration delay;  // Before the replica may be told.
  };

  // As GroupState.
  GroupTable(GroupView world, Outbox& outbox, FlightRecorder& recorder,
             ThreadPool& pool, Gpus* gpus);
  GroupTable(const GroupTable&) = delete;
  GroupTable& operator=(const GroupTable&) = delete;

  // From local replicas. A `key` of 0 stands for the world.
  //
  // If it `may_wait`, Open gives no answer to a replica that has come too late
  // for an attempt that the others may repeat. Ask again, for up to kRetryWait.
  std::optional<Answer> Open(int rank, const SubgroupSpec& spec, bool may_wait,
                             absl::Time now);
  void Close(int rank, uint64_t key, absl::string_view how, absl::Time now);
  void Submit(int rank, Submission submission, absl::Time now);
  void Cancel(int rank, const CallBuffers& buffers, absl::Time now);
  void Abort(int rank, uint64_t key, absl::string_view reason, absl::Time now);
  void Leave(int rank, absl::string_view how, absl::Time now);

  // As those of GroupState, for every group.
  void Receive(int worker_id, uint64_t key, Frame::Body body, absl::Time now);
  void LoseWorker(int worker_id, absl::string_view why, absl::Time now);
  void LoseLink(int worker_id, absl::string_view why, absl::Time now);
  void Fail(const absl::Status& error, absl::Time now);
  bool Advance(absl::Time now);
  void Tick(absl::Time now);
  void ExtendTimeouts(int rank, absl::Duration by);

  // For an error of a request that has reached no subgroup: notes that the
  // replica is told it, and counts its ranks in the parent.
  absl::Status Tell(int rank, uint64_t parent, const absl::Status& error,
                    absl::Time now);

  const GroupState& world() const { return world_; }
  void ForEach(absl::FunctionRef<void(const GroupState&)> visit) const;
  bool AreAllBroken() const;
  // Whether a local replica is in any call.
  bool in_call() const;
  // Why nobody should wait for `count` of the world's replicas to come
  // together, if there is a reason: too few are left, or one has gone without a
  // word.
  absl::Status CheckAvailable(int count) const;

 private:
  // What passes from a group to its subgroups.
  struct Family {
    std::map<int, Departure> departures;  // By rank.
    std::vector<int> oldest_first;        // Those ranks.
    std::set<uint64_t> children;
  };

  struct Subgroup {
    // The rank in this subgroup, or -1.
    int RankOf(int world_rank) const;

    std::unique_ptr<GroupState> epoch;
    std::vector<int> ranks;
    // The local members that have opened it and not left. It ends with the last
    // of them, and so never before its own subgroups.
    std::set<int> present;
    int opened = 0;
    Family* parent = nullptr;
    Family family;
  };

  // A peer's row for a subgroup that no local replica has made yet.
  struct EarlyFrame {
    int worker_id = 0;
    uint64_t key = 0;
    Frame::Body body;
  };

  // Null if it has ended here.
  const GroupState* Find(uint64_t key) const;
  Family& FamilyOf(uint64_t key);
  // As `look` in Attempts::Take.
  std::optional<absl::Status> LookUp(uint64_t key) const;
  GroupView ViewOf(const GroupView& parent, const std::vector<int>& ranks,
                   absl::string_view name) const;
  void Refuse(const GroupView& view, const Refusal& refusal, absl::Time now);
  void OnRefusal(uint64_t key, const Refusal& refusal, absl::Time now);
  Opening Enter(int rank, Family& parent, GroupView view, absl::Time now);
  // Tells a new subgroup what has happened before.
  void CatchUp(uint64_t key, absl::Time now);
  void RepeatLoss(int worker_id, uint64_t key);
  void ReceiveUnknown(int worker_id, uint64_t key, Frame::Body body,
                      absl::Time now);
  // What keeps a local replica from the calls of the group with this key.
  std::optional<StallReport::StalledRank> FindStallOutside(
      uint64_t key, int rank, absl::Time now) const;
  StallInspector::Elsewhere Outside(uint64_t key) const;
  // Records a departure from a group, and tells its subgroups. Returns whether
  // that was news.
  bool Spread(Family& family, const Departure& departure, absl::Time now);
  void TellOfDeparture(uint64_t key, const Departure& departure,
                       absl::Time now);

  Outbox& outbox_;
  FlightRecorder& recorder_;
  ThreadPool& pool_;
  Gpus* const gpus_;
  LastErrors last_errors_;
  GroupState world_;
  Family family_;
  std::map<uint64_t, Subgroup> subgroups_;
  Attempts attempts_;
  std::deque<EarlyFrame> early_;

  // What a subgroup that is made later must hear of too.
  std::map<int, std::string> lost_links_;
  std::vector<std::pair<int, std::string>> lost_workers_;  // Oldest first.
  absl::Status failure_;
};

}  // namespace muster::collectives

#endif  // MUSTER_COLLECTIVES_GROUP_TABLE_H_
