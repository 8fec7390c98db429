#include "server/worker/failure_detector.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "collectives/base/text.h"

namespace muster::server {

FailureDetector::FailureDetector(const Identity& self,
                                 const cluster::StallClock& clock)
    : self_(self),
      clock_(clock),
      peers_(self.spec.workers.size(), {.has_data_link = !self.dials_lazily}) {}

void FailureDetector::ExpectData(int worker, bool is_expected) {
  Peer& peer = peers_[worker];
  if (is_expected && !peer.has_data_link) {
    peer.data = {.heard = peer.control.heard};
    peer.data_expected = clock_.awake();
  }
  peer.has_data_link = is_expected;
}

void FailureDetector::OnLinksUp(int worker, uint64_t incarnation) {
  peers_[worker].connected = true;
  peers_[worker].incarnation = incarnation;
  peers_[worker].data = peers_[worker].control = {.heard = clock_.awake()};
  peers_[worker].stalled = false;
}

void FailureDetector::OnLinksDown(int worker) {
  peers_[worker].connected = false;
  peers_[worker].stalled = false;
}

void FailureDetector::OnFrame(int worker, bool control) {
  Peer& peer = peers_[worker];
  peer.link(control) = {.heard = clock_.awake()};
  if (LinkState& other = peer.link(!control);
      !other.left_behind && IsLongSilent(other)) {
    other.left_behind = clock_.awake();
  }
}

void FailureDetector::OnDataBytes(int worker, absl::Duration ago) {
  LinkState& data = peers_[worker].data;
  data.heard = std::max(data.heard, clock_.awake() - ago);
  if (!IsLongSilent(data)) data.left_behind.reset();
}

void FailureDetector::OnStall(int worker, bool control) {
  peers_[worker].stalled = true;
  peers_[worker].last_stall = Stall{control, clock_.awake(), epochs_};
}

bool FailureDetector::IsDataLate(int worker) const {
  const Peer& peer = peers_[worker];
  return peer.connected && peer.has_data_link &&
         clock_.awake() - peer.data.heard > 2 * interval();
}

bool FailureDetector::IsControlLate(int worker) const {
  const Peer& peer = peers_[worker];
  return peer.connected && clock_.awake() - peer.control.heard > 2 * interval();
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
    if (!peer.connected || peer.stalled || !peer.has_data_link) continue;
    const bool has_data_stalled =
        HasStalled(peer.data) &&
        clock_.awake() - peer.data_expected > self_.spec.heartbeat_timeout;
    if (has_data_stalled || HasStalled(peer.control)) {
      OnStall(worker, /*control=*/!has_data_stalled);
      stalls.push_back(worker);
    }
  }
  return stalls;
}

std::vector<FailureDetector::Loss> FailureDetector::TakeLosses() {
  const absl::Duration timeout = self_.spec.heartbeat_timeout;
  std::vector<Loss> losses;
  for (int worker = 0; worker < static_cast<int>(peers_.size()); ++worker) {
    Peer& peer = peers_[worker];
    const absl::Duration heard = std::max(peer.data.heard, peer.control.heard);
    if (peer.connected &&
        (peer.stalled ? AgeOf(*peer.last_stall) > 2 * interval()
                      : clock_.awake() - heard > timeout)) {
      peer.connected = false;
      losses.push_back(
          {worker, absl::StrCat("has been silent for ",
                                collectives::FormatSeconds(timeout),
                                "; it is frozen or cut off")});
    }
  }
  return losses;
}

}  // namespace muster::server
