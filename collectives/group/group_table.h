// One worker's groups for one epoch: the world, which all replicas connect to,
// and its subgroups. It routes calls and frames to the right GroupState, and
// tells all of them when a replica or a worker is gone. It is a state machine,
// as they are, and a Job owns it.
//
// A subgroup needs no resolver, as its members work out the same key by
// themselves (attempts.h). A replica that leaves a group leaves all subgroups
// of it, made or yet to be made.

#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/status/statusor.h"
#include "collectives/group/attempts.h"
#include "collectives/group/group_state.h"
#include "collectives/group/stall_inspector.h"
#include "collectives/group/stall_reporter.h"
#include "collectives/group/subgroup.h"

namespace muster::collectives {

class GroupTable {
 public:
  // An error's ranks are the parent's.
  struct Answer {
    absl::StatusOr<Opening> opening;
    absl::Duration delay;  // Before the replica may be told.
  };

  // A local replica in one of the groups. It holds until the next event.
  struct Member {
    GroupState& group;
    int rank = 0;
  };

  // `context` must outlive it.
  GroupTable(GroupView world, const GroupContext& context);
  GroupTable(const GroupTable&) = delete;
  GroupTable& operator=(const GroupTable&) = delete;

  // From local replicas. A `key` of 0 stands for the world.
  //
  // If it `may_wait`, Open gives no answer to a replica that has come too late
  // for an attempt that the others may repeat. Ask again, for up to kRetryWait.
  std::optional<Answer> Open(WorldRank rank, const SubgroupSpec& spec,
                             bool may_wait, absl::Time now);
  void Leave(WorldRank rank, uint64_t key, absl::string_view how,
             absl::Time now);
  void Submit(WorldRank rank, Submission submission, absl::Time now);
  // For what concerns one group alone. Nothing if that has ended here, or the
  // replica is none of its members.
  std::optional<Member> FindMember(WorldRank rank, uint64_t key);

  // As those of GroupState, for every group.
  void Cancel(WorldRank rank, const CallBuffers& buffers, absl::Time now);
  void ExtendTimeouts(WorldRank rank, absl::Duration by);
  void Receive(WorkerId from, uint64_t key, Frame::Body body, absl::Time now);
  void LoseWorker(WorkerId id, absl::string_view why, absl::Time now);
  void LoseLink(WorkerId id, absl::string_view why, absl::Time now);
  void Fail(const absl::Status& error, absl::Time now);
  bool Advance(absl::Time now);
  void Tick(absl::Time now);

  // Call it when a local replica has said where it is.
  void ReportStalls(absl::Time now);

  // For an error of a request that has reached no subgroup: notes that the
  // replica is told it, and counts its ranks in the parent.
  absl::Status Tell(WorldRank rank, uint64_t parent, const absl::Status& error,
                    absl::Time now);

  const GroupState& world() const { return *groups_.begin()->second.state; }
  // The world comes first.
  std::vector<const GroupState*> All() const;
  bool AreAllBroken() const;
  // Whether a local replica is in any call.
  bool in_call() const;
  // Why nobody should wait for `count` of the world's replicas to come
  // together, if there is a reason: too few are left, or one has gone without a
  // word.
  absl::Status CheckAvailable(int count) const;

 private:
  struct Group {
    std::unique_ptr<GroupState> state;
    std::optional<StallInspector> inspector;
    std::set<uint64_t> children;
    // The rest is of subgroups. One ends with the last of the local members
    // that have opened it and not left, and so never before its children.
    Group* parent = nullptr;
    std::set<WorldRank> present;
    int opened = 0;
  };

  // A peer's row for a subgroup that no local replica has made yet.
  struct EarlyFrame {
    WorkerId from{};
    uint64_t key = 0;
    Frame::Body body;
  };

  // Frames have the world's own key, where replicas say 0.
  uint64_t KeyHere(uint64_t key) const {
    return key == world().view().key ? 0 : key;
  }
  // Null if it has ended here.
  GroupState* Find(uint64_t key) const;
  // Whether the worker is in the world, and some of its replicas still are.
  bool IsNeeded(WorkerId id) const;
  // As `look` in Attempts::Take.
  std::optional<absl::Status> LookUp(uint64_t key) const;
  Group& Add(uint64_t key, GroupView view);
  Opening Enter(WorldRank rank, Group& parent, GroupView view, absl::Time now);
  // Tells a new subgroup what has happened before.
  void CatchUp(uint64_t key, absl::Time now);
  void DropEarlyFrames(uint64_t key);
  void Refuse(const GroupView& view, const Refusal& refusal, absl::Time now);
  void OnRefusal(uint64_t key, const Refusal& refusal, absl::Time now);
  void RepeatLoss(WorkerId to, uint64_t key);
  void ReceiveUnknown(WorkerId from, uint64_t key, Frame::Body body,
                      absl::Time now);
  // `key` is as frames have it, here and in the next.
  void OnStallQuery(WorkerId from, uint64_t key, const StallQuery& query,
                    absl::Time now);
  void OnStallReport(WorkerId from, uint64_t key, StallReport report,
                     absl::Time now);
  // These two ignore the rank in `departure`. The first is for a group's
  // subgroups, and the second for one group and its subgroups.
  void DepartFromChildren(Group& group, WorldRank rank,
                          const Departure& departure, absl::Time now);
  void Depart(uint64_t key, WorldRank rank, Departure departure,
              absl::Time now);

  const GroupContext& context_;
  LastErrors last_errors_;
  Attempts attempts_;
  std::map<uint64_t, Group> groups_;
  // The keys of all that are not idle, so that the rest cost a call nothing.
  absl::btree_set<uint64_t> active_;
  std::optional<StallReporter> reporter_;  // Set once the world is.
  std::deque<EarlyFrame> early_;

  // What a subgroup that is made later must hear of too.
  std::map<WorkerId, std::string> lost_links_;
  std::vector<std::pair<WorkerId, std::string>> lost_workers_;  // Oldest first.
  absl::Status failure_;
};

}  // namespace muster::collectives
