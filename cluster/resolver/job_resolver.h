// Decides one job's epochs. A state machine; a Resolver owns one for each job.
//
// Two epochs of a job never run at once. The next one holds a replica on every
// device of the cluster, or a member of the newest one who has asked to leave
// it, and no call of an epoch completes without all its members. A named job
// whose members are all gone has ended, and its name may start another run.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "cluster/resolver/census.h"
#include "cluster/resolver/pending_groups.h"
#include "cluster/resolver/terms.h"
#include "cluster/resolver/view.h"

namespace muster::cluster {

// How long a reform with enough replicas waits for live ones that have not
// called.
inline constexpr absl::Duration kReformGrace = absl::Seconds(5);
// How long a replica that is in another's way has to be reported gone.
inline constexpr absl::Duration kLeavingGrace = absl::Milliseconds(1500);

class JobResolver {
 public:
  // What all jobs share.
  class Host {
   public:
    virtual ~Host() = default;
    virtual void Announce(int worker, Announcement news) = 0;
    // Whether the view is to wait for OnStored.
    virtual bool StoreFirst(const std::shared_ptr<const View>& view) = 0;
    // Each call gives a greater one than any resolver has before.
    virtual uint64_t NextRun() = 0;
    // It differs from every other view's.
    virtual uint64_t NextGroupKey() = 0;
    // Of two jobs that are in each other's way, only one need give up. So this
    // is false just after it was true.
    virtual bool MayTurnAway() = 0;
  };

  // Both must outlive it.
  JobResolver(std::string name, const Census& census, Host& host)
      : census_(census), host_(host), status_{.job = std::move(name)} {}

  // An earlier resolver has stored this view. It comes before all else.
  void Recall(std::shared_ptr<const View> view);
  // It is followed by Decide.
  void OnStored(const std::shared_ptr<const View>& view);
  // A worker has connected, with this view of the job or with none. It is
  // followed by Decide.
  void OnConnected(int worker, std::shared_ptr<const View> view);
  // Call it whenever its replicas or the workers have changed, and at every
  // tick while it `waits`. Returns whether its status has changed.
  bool Decide(absl::Time now);

  bool waits() const { return waits_; }
  // Whether no replica is left that could come back with an older view.
  bool over() const { return workers_.empty(); }
  // Those that had replicas of it when they were last heard from.
  const std::set<int>& workers() const { return workers_; }
  const JoinStatus& status() const { return status_; }

 private:
  using Place = std::pair<int, int>;  // A worker and a device.

  // Of a replica's request to join.
  struct Note {
    Member member;
    absl::Duration seen;  // First, on the census's clock.
    // Whether the replica is to be ignored until its next request.
    bool is_out = false;
    // What that one is to be told.
    absl::Status eviction;
  };

  static Place PlaceOf(const Member& member) {
    return {member.worker, member.device};
  }
  const std::string& name() const { return status_.job; }
  const Note& NoteOf(const Candidate& candidate) const {
    return notes_.at(PlaceOf(candidate.member()));
  }

  Candidates Survey();
  Note Update(const Candidate& candidate);
  void JudgeRecalled(const Candidates& live);
  bool IsRunning(const Candidates& live) const;
  void Reject(const Candidates& candidates, const absl::Status& error);

  void Start(const Candidates& live);
  void CheckRoom(const Candidates& waiting, int least);
  void Reform(const Candidates& live, absl::Time now);
  Candidates Admissible(const Candidates& members, Candidates newcomers);
  absl::Status CompareWithMembers(const Candidates& members,
                                  const Candidate& newcomer) const;
  std::map<int, int> Evictions(const Candidates& live) const;
  void Evict(const Candidate& evicted, int by);
  // For `terms` that are the job's. Past any count if that is unknown.
  int FullSize(const Terms& terms) const;
  // The least epoch that the candidate takes part in, unless it says otherwise.
  static int LeastFor(const Candidate& candidate, const Terms& terms,
                      int full_size);
  bool HasHeardAll();

  void Grant(const Candidates& members, const Terms& terms, uint64_t run);
  void Adopt(std::shared_ptr<const View> view);
  void AnnounceNewest();
  JoinStatus MakeStatus(const Candidates& live, bool is_running);

  const Census& census_;
  Host& host_;
  JoinStatus status_;

  std::shared_ptr<const View> newest_;
  absl::flat_hash_map<Place, int> ranks_;  // In that.
  // Whether that is from the store.
  bool is_stored_ = false;
  // Whether no worker has yet shown that it is of a run that goes on. Until
  // then, none is told of it.
  bool is_recalled_ = false;
  // That view, once its run has been found to be over.
  std::shared_ptr<const View> ended_;
  // Whether the newest is from a worker, and the store has yet to be given it.
  bool needs_storing_ = false;
  // The next view, until it is stored.
  std::shared_ptr<const View> proposed_;
  // Whether no worker can know of a view that this resolver does not.
  bool caught_up_ = false;
  std::optional<absl::Time> quorum_since_;
  std::optional<absl::Duration> crowded_since_;
  PendingGroups pending_groups_;

  absl::flat_hash_map<Place, Note> notes_;
  std::set<int> workers_;
  bool waits_ = false;
};

}  // namespace muster::cluster
