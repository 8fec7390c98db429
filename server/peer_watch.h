// Decides when another worker counts as lost, from what is and is not heard on
// the links to it. A state machine; a Worker owns it.

#ifndef MUSTER_SERVER_PEER_WATCH_H_
#define MUSTER_SERVER_PEER_WATCH_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "cluster/stall_clock.h"
#include "cluster/view.h"
#include "server/network.h"

namespace muster::server {

class PeerWatch {
 public:
  struct Loss {
    int worker = 0;
    std::string why;  // Completes "worker:2 ...".
  };

  // Both must outlive it.
  PeerWatch(const Identity& self, const cluster::StallClock& clock);

  void OnLinksUp(int worker, uint64_t incarnation);
  void OnLinksDown(int worker);
  void OnFrame(int worker, uint64_t group_key);
  // Each worker of the view must soon show that it has the view too.
  void OnView(const cluster::View& view);

  // The workers that have been silent too long. Each is returned once.
  std::vector<Loss> TakeLosses();

  bool connected(int worker) const { return peers_[worker].connected; }
  // Whether the worker has yet to show that it has the view.
  bool awaited(int worker) const { return peers_[worker].awaited; }
  // Whether frames of this incarnation of the worker belong in the view.
  bool IsInView(int worker, uint64_t incarnation) const {
    return peers_[worker].in_view == incarnation;
  }

 private:
  // Times are on the stall clock.
  struct Peer {
    bool connected = false;
    uint64_t incarnation = 0;  // Of the latest links.
    absl::Duration heard;
    std::optional<uint64_t> in_view;  // Its incarnation there.
    bool awaited = false;
  };

  const Identity& self_;
  const cluster::StallClock& clock_;
  std::vector<Peer> peers_;
  uint64_t group_key_ = 0;
  absl::Duration view_since_;
};

}  // namespace muster::server

#endif  // MUSTER_SERVER_PEER_WATCH_H_
