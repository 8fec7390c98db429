// One job's replicas on a worker: who waits for an epoch, and who is in the
// current one. A state machine; a Job owns it.

#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "cluster/resolver/view.h"
#include "server/worker/device_table.h"
#include "server/worker/network.h"
#include "server/worker/resolver_client.h"

namespace muster::server {

// muster.v1.Reform explains the fields.
struct ReformRequest {
  int min_size = 0;
  absl::Duration timeout = collectives::kDefaultTimeout;
  std::vector<int> excluded;
};

class Membership {
 public:
  // All four must outlive it.
  Membership(const Identity& self, DeviceTable& table, ResolverClient& resolver,
             Network& network)
      : self_(self), table_(table), resolver_(resolver), network_(network) {}

  // The device's replica is to wait for its first epoch, or is gone. Neither
  // reports that.
  void Add(int device, absl::Time now);
  void Remove(int device) { devices_.erase(device); }

  // `committed` is how many steps the replica has seen commit in its epoch.
  void Reform(int device, const ReformRequest& request, int64_t committed,
              absl::Time now);
  // As Job::RepeatReform. It asks for no further epoch.
  void Repeat(int device, const ReformRequest& request, absl::Time now);
  void Confirm(int device, int64_t inline_bytes);
  // Ends the replica's wait for an epoch, without reporting that.
  void Reject(int device, const absl::Status& error);

  void SetJoinRequests(int device,
                       std::vector<cluster::JoinRequest> join_requests);

  // Ends the current epoch for the replicas in it, which fail with `error` from
  // now on. It is followed by Admit.
  void Dismiss(const absl::Status& error, int64_t committed);
  // Admits the replicas that `view` names, and returns the ranks on this worker
  // for which there is no longer one waiting.
  std::vector<int> Admit(std::shared_ptr<const cluster::View> view,
                         int64_t inline_bytes);

  void OnJoinStatus(cluster::JoinStatus join_status, absl::Time now);
  void Tick(absl::Time now);
  void ExtendTimeout(int device, absl::Duration by);

  const std::set<int>& devices() const { return devices_; }
  const Replica& replica(int device) const { return *table_[device]; }
  const std::shared_ptr<const cluster::View>& view() const { return view_; }
  const cluster::JoinStatus& join_status() const { return join_status_; }
  bool resolver_connected() const { return resolver_.connected(); }

 private:
  static void Ask(Replica& replica, const ReformRequest& request,
                  absl::Time now);
  void NoteCommitted(Replica& replica, int64_t committed) const;
  absl::Status ExplainWait(const Replica& replica, absl::string_view headline,
                           absl::Time now) const;

  const Identity& self_;
  DeviceTable& table_;
  ResolverClient& resolver_;
  Network& network_;

  std::set<int> devices_;
  std::shared_ptr<const cluster::View> view_;

  cluster::JoinStatus join_status_;
  absl::Time join_status_time_ = absl::InfinitePast();
  // The join status before more replicas went missing, and when they did. One
  // that timed out a moment before this one is not to be blamed for the wait.
  cluster::JoinStatus earlier_;
  absl::Time worsened_ = absl::InfinitePast();
};

}  // namespace muster::server
