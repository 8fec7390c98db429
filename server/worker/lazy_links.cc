#include "server/worker/lazy_links.h"

#include <variant>

#include "collectives/group/subgroup.h"

namespace muster::server {
namespace {

using collectives::Frame;

// No job has it, so no job's end drops a frame that waits under it.
constexpr uint64_t kNoJob = 1;

// Whether it is small, and one that a worker sends to all its peers.
bool MayTakeControlLink(const Frame::Body& body) {
  return std::holds_alternative<collectives::Departure>(body) ||
         std::holds_alternative<collectives::Goodbye>(body) ||
         std::holds_alternative<collectives::Refusal>(body) ||
         collectives::IsCreation(body);
}

}  // namespace

void LazyLinks::Send(collectives::WorkerId id, Frame frame) {
  const int worker = ToInt(id);
  if (is_lazy_ && !frame.on_control_link() && !peers_[worker].is_sending) {
    if (std::holds_alternative<collectives::Heartbeat>(frame.body)) return;
    frame.is_diverted = MayTakeControlLink(frame.body);
    if (!frame.is_diverted) ChangeOver(worker);
  }
  network_.Send(id, std::move(frame));
}

void LazyLinks::ChangeOver(int worker) {
  if (std::exchange(peers_[worker].is_sending, true)) return;
  network_.Send(
      collectives::WorkerId{worker},
      {.body = collectives::Heartbeat{.changes_over = true}, .job = kNoJob});
  network_.DialData(worker);
  detector_.ExpectData(worker, true);
}

bool LazyLinks::Admit(int worker, Frame& frame) {
  if (!is_lazy_) return true;
  Peer& peer = peers_[worker];
  const auto* beat = std::get_if<collectives::Heartbeat>(&frame.body);
  if (beat != nullptr && beat->changes_over) {
    peer.is_receiving = true;
    ChangeOver(worker);
    return false;
  }
  if (beat != nullptr || frame.on_control_link() || peer.is_receiving)
    return true;
  peer.early.push_back(std::move(frame));
  return false;
}

std::vector<Frame> LazyLinks::TakeDue(int worker) {
  Peer& peer = peers_[worker];
  return peer.is_receiving ? std::exchange(peer.early, {})
                           : std::vector<Frame>();
}

// Only a second link tells one that has stalled from a worker that is frozen.
void LazyLinks::Tick() {
  for (int worker = 0; is_lazy_ && worker < std::ssize(peers_); ++worker) {
    if (detector_.IsControlLate(worker)) ChangeOver(worker);
  }
}

void LazyLinks::OnLinksDown(int worker) {
  peers_[worker] = {};
  detector_.ExpectData(worker, !is_lazy_);
}

void LazyLinks::ResetLinks(int worker) {
  network_.ResetLinks(worker);
  OnLinksDown(worker);
}

}  // namespace muster::server
