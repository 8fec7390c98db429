// One worker's groups for one epoch: the world, which all replicas connect to,
// and its subgroups. It routes calls and frames to the right Epoch, and tells
// all of them when a replica or a worker is gone. A state machine, as Epoch is.
//
// A subgroup needs no resolver. Its key is a hash of its parent's, its ranks,
// its name, and how often each member has made that same subgroup before, so
// its members work out the same key by themselves. A replica that leaves a
// group leaves all subgroups of it, made or yet to be made.
//
// Ranks here are the world's.

#ifndef MUSTER_COLLECTIVES_GROUPS_H_
#define MUSTER_COLLECTIVES_GROUPS_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/epoch.h"
#include "collectives/frame.h"
#include "collectives/journal.h"
#include "collectives/roster.h"

namespace muster::collectives {

// A replica's place in a subgroup.
struct Opening {
  uint64_t key = 0;
  int rank = 0;
  std::vector<int> ranks;  // Every member's in the world.
  int64_t inline_bytes = 0;
};

// The call in which a subgroup's members meet. Each submits it after Open.
Submission CreationOf(const Opening& opening);

class Groups {
 public:
  // As Epoch.
  Groups(Roster world, Outbox& outbox, Journal& journal, Team& team,
         Gpus* gpus);

  // From local replicas. A `key` of 0 stands for the world.
  absl::StatusOr<Opening> Open(int rank, uint64_t parent,
                               std::vector<int> ranks, absl::string_view name,
                               absl::Time now);
  void Close(int rank, uint64_t key, absl::string_view how, absl::Time now);
  void Submit(int rank, Submission submission, absl::Time now);
  void Cancel(int rank, const Port& port, absl::Time now);
  void Abort(int rank, uint64_t key, absl::string_view reason, absl::Time now);
  void Leave(int rank, absl::string_view how, absl::Time now);

  // As those of Epoch, for every group.
  void Receive(int worker_id, uint64_t key, Frame::Body body, absl::Time now);
  void LoseWorker(int worker_id, absl::string_view why, absl::Time now);
  void Fail(const absl::Status& error, absl::Time now);
  bool Advance(absl::Time now);
  void Tick(absl::Time now);

  const Epoch& world() const { return world_; }
  void ForEach(absl::FunctionRef<void(const Epoch&)> visit) const;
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
    std::set<uint64_t> children;
  };

  struct Subgroup {
    // The rank in this subgroup, or -1.
    int RankOf(int world_rank) const;

    std::unique_ptr<Epoch> epoch;
    std::vector<int> ranks;
    // The local members that have not left. It ends with the last of them, and
    // so never before its own subgroups.
    int present = 0;
    Family* parent = nullptr;
    Family family;
  };

  // A frame of a subgroup that no local replica has made yet.
  struct EarlyFrame {
    int worker_id = 0;
    uint64_t key = 0;
    Frame::Body body;
  };

  absl::StatusOr<Family*> FindParent(int rank, uint64_t key,
                                     const std::vector<int>& ranks);
  absl::Status Refuse(int rank, uint64_t key, const std::vector<int>& ranks);
  Subgroup& Create(uint64_t key, Family& parent, std::vector<int> ranks,
                   absl::string_view name, absl::Time now);
  void ReceiveUnknown(int worker_id, uint64_t key, Frame::Body body);
  // Records a departure from a group, and tells its subgroups. Returns whether
  // that was news.
  bool Spread(Family& family, const Departure& departure, absl::Time now);
  void TellOfDeparture(uint64_t key, const Departure& departure,
                       absl::Time now);

  Outbox& outbox_;
  Journal& journal_;
  Team& team_;
  Gpus* const gpus_;
  Epoch world_;
  Family family_;
  std::map<uint64_t, Subgroup> subgroups_;
  // By local replica: how often it has made each set of ranks and name.
  std::vector<absl::flat_hash_map<uint64_t, uint64_t>> made_;
  std::deque<EarlyFrame> early_;

  // What a subgroup that is made later must hear of too.
  std::map<int, std::string> lost_workers_;
  absl::Status failure_;
};

}  // namespace muster::collectives

#endif  // MUSTER_COLLECTIVES_GROUPS_H_
