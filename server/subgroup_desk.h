// Where a worker's replicas ask for subgroups. One that names its ranks opens
// at once. One that gives a key and a size waits here until the resolver has
// found the members. A state machine; a Worker owns one for each epoch.

#ifndef MUSTER_SERVER_SUBGROUP_DESK_H_
#define MUSTER_SERVER_SUBGROUP_DESK_H_

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cluster/view.h"
#include "collectives/groups.h"
#include "collectives/limits.h"
#include "collectives/port.h"
#include "server/membership.h"

namespace muster::server {

struct SubgroupRequest {
  // A parent's key, the world's ranks and a name, or else a claim.
  uint64_t parent = 0;
  std::vector<int> ranks;
  std::string name;
  std::optional<cluster::Claim> claim;
  absl::Duration timeout = collectives::kDefaultTimeout;
  // Hears how the members' meeting ended, after `on_opened` if it began.
  std::shared_ptr<collectives::Port> port;
  std::function<void(const collectives::Opening&)> on_opened;
};

class SubgroupDesk {
 public:
  // Both must outlive it.
  SubgroupDesk(collectives::Groups& groups, Membership& membership)
      : groups_(groups), membership_(membership) {}

  void Ask(int device, int rank, SubgroupRequest request, absl::Time now);
  // Call it whenever the resolver's standing changes, and at every tick.
  void Review(absl::Time now);
  // Fails the claims of one device, or of all.
  void Fail(std::optional<int> device, const absl::Status& error);

 private:
  struct Waiter {
    int device = 0;
    int rank = 0;
    SubgroupRequest request;
    absl::Time asked;
    absl::Time next_warning;
  };

  void Open(int rank, SubgroupRequest request, absl::Time now);
  const cluster::Assembly* AssemblyOf(const Waiter& waiter) const;
  // Returns whether the waiter has been answered.
  bool Serve(Waiter& waiter, absl::Time now);
  absl::Status CheckPlace(const Waiter& waiter,
                          const cluster::Assembly& assembly) const;
  absl::Status ExplainWait(const Waiter& waiter,
                           absl::string_view headline) const;
  void Announce(int device);

  collectives::Groups& groups_;
  Membership& membership_;
  std::list<Waiter> waiters_;
};

}  // namespace muster::server

#endif  // MUSTER_SERVER_SUBGROUP_DESK_H_
