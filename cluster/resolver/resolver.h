// The resolver: the one place where the group's next epoch is decided.
//
// Its state is soft. All that it knows comes from the workers' reports, so one
// that restarts catches up from them. It is a state machine: events and the
// time come in as arguments, and it speaks through an Outbox. One thread
// calls it.
//
// Two epochs never run at once. The next one holds either every configured
// replica, or a member of the newest one who has asked to leave it, and no call
// of an epoch completes without all its members.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "cluster/resolver/pending_groups.h"
#include "cluster/resolver/view.h"
#include "cluster/spec/spec.h"
#include "cluster/spec/stall_clock.h"

namespace muster::cluster {

// How long a reform with enough replicas waits for live ones that have not
// called.
inline constexpr absl::Duration kReformGrace = absl::Seconds(5);

class Resolver {
 public:
  // No method blocks or calls back into the resolver.
  class Outbox {
   public:
    virtual ~Outbox() = default;
    virtual void SendView(int worker, std::shared_ptr<const View> view) = 0;
    virtual void SendJoinStatus(int worker, const JoinStatus& join_status) = 0;
    virtual void Disconnect(int worker) = 0;
  };

  // `incarnation` must differ from every earlier resolver's.
  Resolver(ClusterSpec spec, uint64_t incarnation, Outbox& outbox);

  // The report has passed Validate.
  void OnReport(int worker, Report report, absl::Time now);
  void OnDisconnect(int worker, absl::Time now);
  // Call it about every 50 ms.
  void Tick(absl::Time now);

  bool connected(int worker) const { return workers_[worker].connected; }
  const JoinStatus& join_status() const { return join_status_; }

 private:
  struct Worker {
    bool connected = false;
    absl::Duration heard;  // On the stall clock.
    Devices devices;       // None until it has reported.
    std::vector<Report::Replica> replicas;
  };

  using Candidates = std::vector<const Report::Replica*>;

  bool IsMember(const Report::Replica& replica) const;
  bool IsWaiting(const Report::Replica& replica) const;
  bool MustHearFrom(int worker) const;
  void Adopt(std::shared_ptr<const View> view);
  void Decide(absl::Time now);
  std::optional<Candidates> FindQuorum(Candidates waiting) const;
  void Grant(const Candidates& members);
  void UpdateJoinStatus();
  std::vector<PendingGroups::Requester> Requesters() const;

  const ClusterSpec spec_;
  const uint64_t incarnation_;
  Outbox& outbox_;
  StallClock clock_;

  std::vector<Worker> workers_;
  std::shared_ptr<const View> newest_;
  // Whether no worker can know of a view that this resolver does not.
  bool caught_up_ = false;
  std::optional<absl::Time> quorum_since_;
  PendingGroups pending_groups_;

  JoinStatus join_status_;
  absl::Time next_announcement_ = absl::InfinitePast();
};

}  // namespace muster::cluster
