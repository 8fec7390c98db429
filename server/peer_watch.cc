#include "server/peer_watch.h"

#include "absl/strings/str_cat.h"
#include "collectives/fault.h"

namespace muster::server {
namespace {

// A member whose links closed before the view came has most likely died, which
// is owed to its peers within a second. This leaves it time to connect again.
constexpr absl::Duration kReconnectGrace = absl::Milliseconds(800);

}  // namespace

PeerWatch::PeerWatch(const Identity& self, const cluster::StallClock& clock)
    : self_(self), clock_(clock), peers_(self.spec.workers.size()) {}

void PeerWatch::OnLinksUp(int worker, uint64_t incarnation) {
  peers_[worker].connected = true;
  peers_[worker].incarnation = incarnation;
  peers_[worker].heard = clock_.awake();
}

void PeerWatch::OnLinksDown(int worker) {
  peers_[worker].connected = false;
  peers_[worker].awaited = false;
}

void PeerWatch::OnFrame(int worker, uint64_t group_key) {
  Peer& peer = peers_[worker];
  peer.heard = clock_.awake();
  // Once it is not awaited, only silence on both links gives it away. A worker
  // that has restarted knows the view too, but is not the one in it.
  if (group_key == group_key_ && peer.connected &&
      peer.incarnation == peer.in_view) {
    peer.awaited = false;
  }
}

void PeerWatch::OnView(const cluster::View& view) {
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

std::vector<PeerWatch::Loss> PeerWatch::TakeLosses() {
  const absl::Duration timeout = self_.spec.heartbeat_timeout;
  const absl::Duration waited = clock_.awake() - view_since_;
  std::vector<Loss> losses;
  for (int worker = 0; worker < static_cast<int>(peers_.size()); ++worker) {
    Peer& peer = peers_[worker];
    std::string why;
    if (peer.connected && clock_.awake() - peer.heard > timeout) {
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
