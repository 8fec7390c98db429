#include "server/worker/failure_detector.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "collectives/base/text.h"

namespace muster::server {
namespace {

// A member whose links closed before the view came has most likely died, which
// is owed to its peers within a second. This leaves it time to connect again.
constexpr absl::Duration kReconnectGrace = absl::Milliseconds(800);

}  // namespace

FailureDetector::FailureDetector(const Identity& self,
                                 const cluster::StallClock& clock)
    : self_(self), clock_(clock), peers_(self.spec.workers.size()) {}

void FailureDetector::OnLinksUp(int worker, uint64_t incarnation) {
  peers_[worker].connected = true;
  peers_[worker].incarnation = incarnation;
  peers_[worker].data = peers_[worker].control = {.heard = clock_.awake()};
  peers_[worker].stalled = false;
}

void FailureDetector::OnLinksDown(int worker) {
  peers_[worker].connected = false;
  peers_[worker].awaited = false;
  peers_[worker].stalled = false;
}

void FailureDetector::OnFrame(int worker, uint64_t group_key, bool control) {
  Peer& peer = peers_[worker];
  peer.link(control) = {.heard = clock_.awake()};
  if (LinkState& other = peer.link(!control);
      !other.left_behind && IsLongSilent(other)) {
    other.left_behind = clock_.awake();
  }
  // Once it is not awaited, only silence on both links gives it away. A worker
  // that has restarted knows the view too, but is not the one in it.
  if (group_key == group_key_ && peer.connected &&
      peer.incarnation == peer.in_view) {
    peer.awaited = false;
  }
}

void FailureDetector::OnDataBytes(int worker, absl::Duration ago) {
  LinkState& data = peers_[worker].data;
  data.heard = std::max(data.heard, clock_.awake() - ago);
  if (!IsLongSilent(data)) data.left_behind.reset();
}

void FailureDetector::OnStall(int worker, bool control) {
  peers_[worker].stalled = true;
  peers_[worker].last_stall = Stall{control, clock_.awake(), group_key_};
}

bool FailureDetector::IsDataLate(int worker) const {
  const Peer& peer = peers_[worker];
  return peer.connected && clock_.awake() - peer.data.heard > 2 * interval();
}

bool FailureDetector::IsLongSilent(const LinkState& link) const {
  return clock_.awake() - link.heard > 3 * interval();
}

// When a worker wakes or a network is repaired, one link is heard a moment
// before the other, which is therefore given time to catch up.
bool FailureDetector::HasStalled(const LinkState& link) const {
  return clock_.awake() - link.heard > self_.spec.heartbeat_timeout &&
         link.left_behind && clock_.awake() - *link.left_behind > interval();
}

std::string FailureDetector::DescribeStall(int worker) const {
  const auto name = [this](int index) {
    const auto& [task, address] = self_.spec.workers[index];
    return absl::StrCat(task.ToString(), " at ", address.ToString());
  };
  return absl::StrCat(
      "the ", peers_[worker].last_stall->control ? "control" : "data",
      " link between ", name(std::min(worker, self_.index)), " and ",
      name(std::max(worker, self_.index)), " has carried nothing for ",
      collectives::FormatSeconds(self_.spec.heartbeat_timeout),
      ", though both are alive. Check the firewalls and the MTU between them");
}

std::vector<int> FailureDetector::TakeStalls() {
  std::vector<int> stalls;
  for (int worker = 0; worker < static_cast<int>(peers_.size()); ++worker) {
    const Peer& peer = peers_[worker];
    if (peer.connected && !peer.stalled &&
        (HasStalled(peer.data) || HasStalled(peer.control))) {
      OnStall(worker, /*control=*/!HasStalled(peer.data));
      stalls.push_back(worker);
    }
  }
  return stalls;
}

void FailureDetector::OnView(const cluster::View& view) {
  group_key_ = view.group_key;
  view_since_ = clock_.awake();
  for (Peer& peer : peers_) {
    peer.in_view.reset();
    peer.awaited = false;
  }
  for (const cluster::Member& member : view.members) {
    peers_[member.worker].in_view = member.worker_incarnation;
    peers_[member.worker].awaited = member.worker != self_.index;
  }
}

std::vector<FailureDetector::Loss> FailureDetector::TakeLosses() {
  const absl::Duration timeout = self_.spec.heartbeat_timeout;
  const absl::Duration waited = clock_.awake() - view_since_;
  std::vector<Loss> losses;
  for (int worker = 0; worker < static_cast<int>(peers_.size()); ++worker) {
    Peer& peer = peers_[worker];
    std::string why;
    const absl::Duration heard = std::max(peer.data.heard, peer.control.heard);
    if (peer.connected &&
        (peer.stalled ? AgeOf(*peer.last_stall) > 2 * interval()
                      : clock_.awake() - heard > timeout)) {
      why = absl::StrCat("has been silent for ",
                         collectives::FormatSeconds(timeout),
                         "; it is frozen or cut off");
      peer.connected = false;
    } else if (!peer.awaited) {
      continue;
    } else if (peer.connected && peer.incarnation > peer.in_view) {
      why = "has restarted";
    } else if (peer.connected && waited > timeout) {
      why = "has not heard of this epoch from the resolver";
    } else if (!peer.connected &&
               (waited > timeout || (peer.incarnation == peer.in_view &&
                                     waited > kReconnectGrace))) {
      why = absl::StrCat("at ", self_.spec.workers[worker].address.ToString(),
                         " has no connection with ", self_.task().ToString());
    } else {
      continue;
    }
    peer.awaited = false;
    losses.push_back({worker, std::move(why)});
  }
  return losses;
}

}  // namespace muster::server
