// Decides when another worker counts as lost, or one of the links to it as
// stalled, from what is and is not heard on them. A state machine; a Node
// owns it.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "cluster/resolver/view.h"
#include "cluster/spec/stall_clock.h"
#include "server/worker/network.h"

namespace muster::server {

class FailureDetector {
 public:
  struct Loss {
    int worker = 0;
    std::string why;  // Completes "worker:2 ...".
  };

  // One link has carried nothing for the heartbeat timeout, while the other has
  // shown that the worker is alive.
  struct Stall {
    bool control = false;
    absl::Duration found;  // On the stall clock.
    int64_t epochs = 0;    // That had begun by then.
  };

  // Both must outlive it.
  FailureDetector(const Identity& self, const cluster::StallClock& clock);

  void OnLinksUp(int worker, uint64_t incarnation);
  void OnLinksDown(int worker);
  // Whether there is to be a data link, which from then on may stall.
  void ExpectData(int worker, bool is_expected);
  void OnFrame(int worker, bool control);
  // Part of a frame arrived on the data link that long ago.
  void OnDataBytes(int worker, absl::Duration ago);
  // The worker has found the stall itself.
  void OnStall(int worker, bool control);
  // Of any job.
  void OnEpoch() { ++epochs_; }

  // The workers with a link that has just stalled. Each is to be told of that
  // on the other link, and close both. One that does not becomes a Loss.
  std::vector<int> TakeStalls();
  // The workers that have been silent too long. Each is returned once.
  std::vector<Loss> TakeLosses();

  bool connected(int worker) const { return peers_[worker].connected; }
  // Whether a heartbeat on that link is well overdue.
  bool IsDataLate(int worker) const;
  bool IsControlLate(int worker) const;
  // Whether the latest links have stalled, until they are reported down.
  bool stalled(int worker) const { return peers_[worker].stalled; }
  // It is remembered after the links have been made again.
  const std::optional<Stall>& last_stall(int worker) const {
    return peers_[worker].last_stall;
  }
  absl::Duration AgeOf(const Stall& stall) const {
    return clock_.awake() - stall.found;
  }
  // The last stall, as a clause that both workers word alike.
  std::string DescribeStall(int worker) const;
  // Whether no epoch has begun since.
  bool IsRecent(const Stall& stall) const { return stall.epochs == epochs_; }
  // Of the latest links.
  uint64_t incarnation(int worker) const { return peers_[worker].incarnation; }

 private:
  // Times are on the stall clock.
  struct LinkState {
    absl::Duration heard;
    // When the other link was first heard during a long silence of this one.
    std::optional<absl::Duration> left_behind;
  };
  struct Peer {
    LinkState& link(bool is_control) { return is_control ? control : data; }

    bool connected = false;
    bool has_data_link = false;
    absl::Duration data_expected = -absl::InfiniteDuration();  // Since when.
    uint64_t incarnation = 0;  // Of the latest links.
    LinkState data;
    LinkState control;
    bool stalled = false;
    std::optional<Stall> last_stall;
  };

  absl::Duration interval() const {
    return cluster::HeartbeatInterval(self_.spec);
  }
  bool IsLongSilent(const LinkState& link) const;
  bool HasStalled(const LinkState& link) const;

  const Identity& self_;
  const cluster::StallClock& clock_;
  std::vector<Peer> peers_;
  int64_t epochs_ = 0;
};

}  // namespace muster::server
