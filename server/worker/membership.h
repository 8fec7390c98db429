// A worker's replicas, and its talk with the resolver about them: who holds
// each device, who waits for an epoch, and who is in the current one. A state
// machine; a Worker owns it.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "cluster/resolver/view.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/base/limits.h"
#include "collectives/base/warning_timer.h"
#include "server/worker/network.h"

namespace muster::server {

// A replica's place in a new epoch.
struct JoinResult {
  int rank = 0;
  std::shared_ptr<const cluster::View> view;
  int64_t inline_bytes = 0;
};

// How the worker answers a replica. No method blocks or calls back into it.
class Listener {
 public:
  virtual ~Listener() = default;
  // Answers Attach or Reform. After a failed Attach the replica must Detach.
  virtual void OnJoined(const absl::StatusOr<JoinResult>& result) = 0;
  // Says whom a long Attach or Reform waits for.
  virtual void OnWaiting(absl::string_view message) = 0;
  // Returns whether the replica is one that answers, by Worker::OnStack.
  virtual bool AskForStack() { return false; }
};

struct AttachRequest {
  std::string device;  // Empty for the first that is free.
  std::string host;
  int pid = 0;
  absl::Duration timeout = collectives::kDefaultTimeout;
  // What to call the group, if not "world".
  std::string label;
};

class Membership {
 public:
  struct Replica {
    cluster::Report::Replica state;
    Listener* listener = nullptr;
    std::string label;  // As in AttachRequest, and safe to print.
    // Its rank in the current view, or else why it has none.
    absl::StatusOr<int> rank;
    // Of its wait for an epoch.
    absl::Time asked;
    absl::Duration timeout;
    collectives::WarningTimer warning;
    // Whether it has repeated its request, and is not answered until Confirm.
    bool repeats = false;
  };

  // All three must outlive it.
  Membership(const Identity& self, const cluster::StallClock& clock,
             Network& network);

  // Returns the device. `listener` must last until Detach.
  absl::StatusOr<int> Attach(const AttachRequest& request, Listener& listener,
                             absl::Time now);
  void Detach(int device);
  // `committed` is how many steps the replica has seen commit in its epoch.
  void Reform(int device, int min_size, absl::Duration timeout,
              int64_t committed, absl::Time now);

  // As Worker::RepeatReform. It asks for no further epoch.
  void Repeat(int device, int min_size, absl::Duration timeout, absl::Time now);
  void Confirm(int device, int64_t inline_bytes);

  void SetJoinRequests(int device,
                       std::vector<cluster::JoinRequest> join_requests);

  // Ends the current epoch for the replicas in it, which fail with `error` from
  // now on. It is followed by Admit.
  void Dismiss(const absl::Status& error, int64_t committed);
  // Admits the replicas that `view` names, and returns the ranks on this worker
  // for which there is no longer one waiting.
  std::vector<int> Admit(std::shared_ptr<const cluster::View> view,
                         int64_t inline_bytes);

  void OnResolverUp();
  // `refusal` is the resolver's reason, if it turned this worker away.
  void OnResolverDown(absl::string_view refusal);
  void OnJoinStatus(cluster::JoinStatus join_status, absl::Time now);
  void Tick(absl::Time now);
  void ExtendTimeout(int device, absl::Duration by);

  // By device.
  const std::vector<std::optional<Replica>>& replicas() const {
    return replicas_;
  }
  const std::shared_ptr<const cluster::View>& view() const { return view_; }
  const cluster::JoinStatus& join_status() const { return join_status_; }
  bool resolver_connected() const { return resolver_connected_; }

 private:
  absl::StatusOr<int> ChooseDevice(const std::string& wanted) const;
  void Ask(Replica& replica, int min_size, absl::Duration timeout,
           absl::Time now);
  void NoteCommitted(Replica& replica, int64_t committed) const;
  void SendReport(bool with_view = false);
  absl::Status ExplainWait(const Replica& replica, absl::string_view headline,
                           absl::Time now) const;

  const Identity& self_;
  const cluster::StallClock& clock_;
  Network& network_;

  std::vector<std::optional<Replica>> replicas_;
  uint64_t incarnations_ = 0;
  std::shared_ptr<const cluster::View> view_;

  bool resolver_connected_ = false;
  std::string refusal_;
  cluster::JoinStatus join_status_;
  absl::Time join_status_time_ = absl::InfinitePast();
  // The join status before more replicas went missing, and when they did. One
  // that timed out a moment before this one is not to be blamed for the wait.
  cluster::JoinStatus earlier_;
  absl::Time worsened_ = absl::InfinitePast();
  // On the stall clock.
  absl::Duration resolver_heard_;
  absl::Duration reported_;
};

}  // namespace muster::server
