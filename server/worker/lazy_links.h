// In a large cluster most pairs of workers never exchange a tensor, so their
// data link is dialled only when one first has a use for it. Until then, the
// few frames that must keep their order take the control link.
//
// Each side says there when it changes over. Frames that overtake that word on
// the data link wait for it, so that the order holds.
//
// A state machine; a Node owns it, and sends through it.

#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "collectives/engine/frame.h"
#include "server/worker/failure_detector.h"
#include "server/worker/network.h"

namespace muster::server {

class LazyLinks final : public Network {
 public:
  // All three must outlive it.
  LazyLinks(const Identity& self, FailureDetector& detector, Network& network)
      : is_lazy_(self.dials_lazily),
        detector_(detector),
        network_(network),
        peers_(self.spec.workers.size()) {}

  // Whether the frame is due, and for the node. If not, it has been taken.
  bool Admit(int worker, collectives::Frame& frame);
  // Those that have become due since they were taken.
  std::vector<collectives::Frame> TakeDue(int worker);
  void OnLinksDown(int worker);
  void Tick();

  void Send(collectives::WorkerId id, collectives::Frame frame) override;
  void ResetLinks(int worker) override;

  void Log(absl::string_view message) override { network_.Log(message); }
  void DialData(int worker) override { network_.DialData(worker); }
  void DropWaiting(int worker, uint64_t job) override {
    network_.DropWaiting(worker, job);
  }
  void SendReport(const cluster::Report& report) override {
    network_.SendReport(report);
  }
  void ResetResolverLink() override { network_.ResetResolverLink(); }

 private:
  struct Peer {
    bool is_sending = false;  // On the data link, as is the next.
    bool is_receiving = false;
    std::vector<collectives::Frame> early;
  };

  void ChangeOver(int worker);

  const bool is_lazy_;
  FailureDetector& detector_;
  Network& network_;
  std::vector<Peer> peers_;
};

}  // namespace muster::server
