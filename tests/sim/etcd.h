// A simulated etcd, on a host of its own. It is down while that host's daemon
// is, and keeps its keys. A request that has been given up may still arrive. A
// run owns it.

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>

#include "absl/status/statusor.h"
#include "cluster/resolver/store.h"
#include "tests/sim/scenario.h"
#include "tests/sim/wire.h"

namespace muster::sim {

class Etcd {
 public:
  using Answer = std::function<void(absl::StatusOr<cluster::StoreReply>)>;

  Etcd(const Scenario& scenario, Wire& wire)
      : scenario_(scenario), wire_(wire) {}

  // `answer` runs once, unless the asker dies first.
  void Ask(int worker, uint64_t incarnation, Process& asker,
           cluster::StoreRequest request, Answer answer);
  // It renews every lease.
  void OnRestart();

 private:
  cluster::StoreReply Serve(int worker, uint64_t incarnation,
                            const cluster::StoreRequest& request);
  absl::Time Expiry() const {
    return wire_.timeline().now() + cluster::kLeaseTime;
  }

  const Scenario& scenario_;
  Wire& wire_;
  int64_t revision_ = 0;
  std::map<int64_t, absl::Time> leases_;
  std::optional<cluster::Office> office_;
  int64_t office_lease_ = 0;
  cluster::StoreRequest::Views views_;
};

}  // namespace muster::sim
