// A worker's end of its link to the resolver: it reports the replicas of all
// jobs, and notices a resolver that is silent. A state machine; a Node owns it.

#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "cluster/resolver/view.h"
#include "cluster/spec/stall_clock.h"
#include "server/worker/device_table.h"
#include "server/worker/network.h"

namespace muster::server {

class ResolverClient {
 public:
  using Views = std::vector<std::shared_ptr<const cluster::View>>;

  // All four must outlive it.
  ResolverClient(const Identity& self, const cluster::StallClock& clock,
                 const DeviceTable& devices, Network& network)
      : self_(self),
        clock_(clock),
        devices_(devices),
        network_(network),
        device_counts_(self.spec.workers.size()) {
    if (!self.spec.elects_resolver())
      holder_ = self.spec.resolver ? kResolverIndex : 0;
  }

  // From the election. Links to any earlier resolver have been reset.
  void OnElected(int worker);
  void SetOwnStoreFault(const std::string& fault) { own_fault_ = fault; }

  // `views` are the newest of each job.
  void OnUp(Views views);
  // `refusal` is the resolver's reason, if it turned this worker away.
  void OnDown(absl::string_view refusal);
  void OnStatus(const cluster::ClusterStatus& status);
  void Tick();
  // Call it whenever a replica's state has changed.
  void Report() { Send({}); }

  bool connected() const { return connected_; }
  // Whether the resolver is connected, and can grant.
  bool is_served() const { return connected_ && resolvers_fault_.empty(); }
  // Why there can be no new epoch for want of etcd; or empty.
  const std::string& store_fault() const {
    return connected_ ? resolvers_fault_ : own_fault_;
  }
  // "host:port", or empty before any has been elected.
  std::string address() const;
  // As in ClusterStatus::devices.
  const std::vector<int>& device_counts() const { return device_counts_; }
  // "the resolver (...) does not answer".
  std::string DescribeSilence() const;

 private:
  // Adds the worker's own state.
  void Send(cluster::Report report);

  const Identity& self_;
  const cluster::StallClock& clock_;
  const DeviceTable& devices_;
  Network& network_;

  std::optional<int> holder_;  // A worker, or kResolverIndex.
  bool connected_ = false;
  std::string refusal_;
  std::string own_fault_;
  std::string resolvers_fault_;
  std::vector<int> device_counts_;
  // On the stall clock.
  absl::Duration heard_;
  absl::Duration reported_;
};

}  // namespace muster::server
