// Where a worker's replicas ask for subgroups. One that gives a key and a size
// waits here until the resolver has found the members. One that names its ranks
// opens at once, unless it must wait for the reasons in
// collectives/group/attempts.h. A state machine; a Job owns one for each
// epoch.

#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "cluster/resolver/view.h"
#include "collectives/base/limits.h"
#include "collectives/base/warning_timer.h"
#include "collectives/engine/call_buffers.h"
#include "collectives/group/group_table.h"
#include "server/worker/membership.h"

namespace muster::server {

struct SubgroupRequest {
  // A join request takes the place of the parent, the ranks and the name.
  collectives::SubgroupSpec spec;
  std::optional<cluster::JoinRequest> join_request;
  absl::Duration timeout = collectives::kDefaultTimeout;
  // Hears how the members' meeting ended, after `on_opened` if it began.
  std::shared_ptr<collectives::CallBuffers> buffers;
  std::function<void(const collectives::Opening&)> on_opened;
};

class SubgroupRendezvous {
 public:
  // Both must outlive it.
  SubgroupRendezvous(collectives::GroupTable& groups, Membership& membership)
      : groups_(groups), membership_(membership) {}

  void Ask(int device, collectives::WorldRank rank, SubgroupRequest request,
           absl::Time now);
  // Call it whenever the resolver's join status changes, and at every tick.
  void Review(absl::Time now);
  void ExtendTimeouts(int device, absl::Duration by) {
    for (Waiter& waiter : waiters_) {
      if (waiter.device == device) waiter.request.timeout += by;
    }
  }
  // Fails the requests of one device, or of all.
  void Fail(std::optional<int> device, const absl::Status& error,
            absl::Time now);
  void Cancel(const collectives::CallBuffers& buffers, absl::Time now);

 private:
  struct Waiter {
    int device = 0;
    collectives::WorldRank rank{};
    SubgroupRequest request;
    absl::Time asked;
    collectives::WarningTimer warning;
    // When it stops waiting for another attempt, or is told of its refusal.
    absl::Time patience_ends;
    absl::Status refusal;
  };
  using Waiters = std::list<Waiter>;

  const cluster::PendingGroup* PendingGroupOf(const Waiter& waiter) const;
  // These three return whether the waiter is done with.
  bool Serve(Waiter& waiter, absl::Time now);
  bool ServeJoinRequest(Waiter& waiter, absl::Time now);
  bool Open(Waiter& waiter, absl::Time now);
  // `error` counts its ranks in the world.
  void Tell(const Waiter& waiter, const absl::Status& error, absl::Time now);
  void Remove(Waiters::iterator waiter);
  absl::Status CheckPlace(const Waiter& waiter,
                          const cluster::PendingGroup& pending_group) const;
  absl::Status ExplainWait(const Waiter& waiter,
                           absl::string_view headline) const;
  void Announce(int device);

  collectives::GroupTable& groups_;
  Membership& membership_;
  Waiters waiters_;
};

}  // namespace muster::server
